"""`specjax.Engine`: requests that arrive at any time share one running batch."""

import atexit
import itertools
import threading
from typing import Any, Self, Unpack

import numpy as np

from specjax.draft.choice import Choice
from specjax.errors import OptionError
from specjax.generation import settings
from specjax.generation.decoding import Decoding
from specjax.generation.request import Prompt, prepare
from specjax.generation.settings import Settings
from specjax.generation.submission import Submission
from specjax.generation.worker import Version, Worker
from specjax.models import Model
from specjax.sampling.values import check_whole

_OF_THE_ENGINE = "draft", "num_draft", "tree", "verifier"
_SAME: Any = object()
"""The default of `update`'s draft, since None stands for no draft."""


class Engine:
    """Decodes requests from any thread or event loop in one batch, which each joins as it comes.

    A request has its own options, streams, and can be cancelled. A long prompt is read a chunk at
    a time between the others' rounds. A prefix that a row still holds, such as a system prompt or
    the earlier turns of a chat, is not read again. Leaving the `with` block waits for all requests,
    or cancels them if an exception is on its way.

    Args:
        target: A model from `load`, or any `Model`. Its mesh must be on one host.
        batch_size: The number of requests that are decoded at once.
        max_waiting: How many more may wait for a row.
        **options: Those of `generate`. `draft`, `num_draft`, `tree` and `verifier` hold for all
            requests, and the others are their defaults. A `seed` is combined with each request's
            number.

    Raises:
        OptionError: If an option is unknown or out of range.
        ModelError: If the draft does not suit the target.

    Examples:
        >>> import specjax
        >>> target, draft = specjax.testing.toy_model(0), specjax.testing.toy_model(1)
        >>> with specjax.Engine(target, draft=draft, batch_size=2) as engine:
        ...     requests = [engine.submit([0], max_new_tokens=n) for n in (2, 5, 3)]
        >>> [len(request.result().tokens) for request in requests]
        [2, 5, 3]
    """

    def __init__(
        self,
        target: Model,
        *,
        batch_size: int = 8,
        max_waiting: int = 1024,
        **options: Unpack[Settings],
    ) -> None:
        check_whole("batch_size", batch_size, least=1)
        check_whole("max_waiting", max_waiting, least=0)
        self._options, self._lock = _without_cache(dict(options)), threading.Lock()
        self._submitted = itertools.count()
        self._version = Version(0, _checked(target, self._options))
        self.batch_size = self._version.decoding.rows(int(batch_size))
        self._worker = Worker(self.batch_size, int(max_waiting), self._version)
        atexit.register(self._stop)  # the interpreter would abort a thread that is inside XLA

    @property
    def target(self) -> Model:
        """The model that new requests go to."""
        return self._version.decoding.model

    @property
    def pending(self) -> int:
        """How many requests are running or waiting."""
        return len(self._worker.unfinished)

    def submit(self, prompt: Prompt, **options: Unpack[Settings]) -> Submission:
        """Checks a request and queues it, without waiting for any decoding.

        Args:
            prompt: As `generate` takes it.
            **options: Those of `generate`, but for `cache` and those that hold for all requests.

        Returns:
            The request, to stream, wait for or cancel.

        Raises:
            PromptError: If the prompt is empty, malformed or too long for the model.
            OptionError: If an option is unknown or out of range, or the engine is closed.
            BusyError: If `max_waiting` requests are waiting already.
        """
        return self.submit_group(prompt, 1, **options)[0]

    def submit_group(self, prompt: Prompt, n: int, **options: Unpack[Settings]) -> list[Submission]:
        """Queues several samples of one prompt, which is read only once.

        Args:
            prompt: As `generate` takes it.
            n: The number of samples.
            **options: As `submit` takes them.

        Returns:
            A request for each sample. All have the same version of the models.

        Raises:
            SpecjaxError: As `submit` does. None of the samples is then queued.
        """
        if shared := [name for name in _OF_THE_ENGINE if name in options]:
            raise OptionError(f"{shared[0]} is shared by all requests. Give it to Engine.")
        own = _without_cache(dict(options))
        if (seed := self._options.get("seed")) is not None and own.get("seed") is None:
            stream = np.random.SeedSequence(seed, spawn_key=(next(self._submitted),))
            own["seed"] = int(stream.generate_state(1, np.uint64)[0])
        while True:  # an update that comes while the prompt is encoded means encoding it again
            version = self._version
            requests = prepare(version.decoding.model, [prompt], self._options | own, n=n, due=0)
            with self._lock:
                if version is self._version:
                    return self._worker.add(requests, version)

    def update(self, target: Model | None = None, draft: Choice = _SAME) -> int:
        """Replaces the target, the draft or both, for the requests that are submitted from now on.

        It does not wait. Earlier requests end under the old models, and only then do later ones
        start, with no prefix kept. Models of the same shapes compile nothing.

        Args:
            target: The new target, such as one from `with_weights`. By default the same.
            draft: Any value of `generate`'s `draft`. By default the same.

        Returns:
            The `version` that later requests will have.

        Raises:
            SpecjaxError: As `Engine` does. The old models then stay.
        """
        with self._lock:
            options = self._options | ({} if draft is _SAME else {"draft": draft})
            decoding = _checked(self.target if target is None else target, options)
            if decoding.target.placement.mesh != self._version.decoding.target.placement.mesh:
                raise OptionError("The new target is on another mesh. Make a new Engine for it.")
            self._options, self._version = options, Version(self._version.number + 1, decoding)
            self._worker.announce(self._version)
            return self._version.number

    def close(self, cancel: bool = False) -> None:
        """Takes no more requests, waits for those that it has, and frees the caches.

        Args:
            cancel: Cancel them instead of waiting.
        """
        try:
            self._worker.close(cancel)
        except KeyboardInterrupt:
            self._worker.close(cancel=True)
            raise
        finally:
            atexit.unregister(self._stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(cancel=kind is not None)

    def _stop(self) -> None:
        self._worker.close(cancel=True)


def _checked(target: Model, options: dict[str, Any]) -> Decoding:
    settings.check_names(options, 1)
    decoding = Decoding.of(target, options)
    settings.row_options(settings.row_settings(options, 0), decoding.target)
    check_whole("seed", options.get("seed") or 0, least=0)
    if decoding.target.placement.hosts.several:
        raise OptionError(
            "An Engine needs a mesh on one host, since requests would reach several hosts in "
            "different orders. Use generate_batch, or an Engine on each host."
        )
    return decoding


def _without_cache(options: dict[str, Any]) -> dict[str, Any]:
    if options.pop("cache", None) is not None:
        raise OptionError("An Engine keeps its prompts' prefixes itself, so leave out cache.")
    return options
