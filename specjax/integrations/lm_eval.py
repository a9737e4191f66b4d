"""A model for lm-evaluation-harness. Importing this registers it under the name "specjax"."""

import json
from collections.abc import Sequence
from typing import Any

from specjax.errors import ModelError, OptionError, PromptError, needing_extra
from specjax.generation import generate_batch
from specjax.generation.scoring import Score, score
from specjax.models import Pretrained, load
from specjax.sampling.values import check_whole

with needing_extra("lm-eval", "specjax.integrations.lm_eval"):
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

__all__ = ["HarnessModel"]

Ids = list[int]


@register_model("specjax")
class HarnessModel(TemplateLM):
    """Answers the harness with `specjax.score` and `specjax.generate_batch`.

    As with the harness's own models, a context that is too long loses its start.

    Args:
        pretrained: A model from `load`, or its name.
        draft: Any value of `generate`'s `draft`, or a model's name. It speeds up generation tasks.
        batch_size: The number of texts that are read or written at once.
        max_length: The most tokens that the model sees at once. By default its context.
        seed: Makes tasks that sample repeatable.
        **loading: Arguments of `load`, for a `pretrained` that is a name.

    Raises:
        SpecjaxError: As `load` does, or if the model has no tokenizer.
    """

    def __init__(
        self,
        pretrained: Pretrained | str,
        draft: Any = None,
        batch_size: int | str = 8,
        max_length: int | None = None,
        seed: int = 0,
        **loading: Any,
    ) -> None:
        super().__init__()
        for unused in "device", "max_batch_size":  # the harness gives these to every model
            loading.pop(unused, None)
        self.target = load(pretrained, **loading) if isinstance(pretrained, str) else pretrained
        if self.target.tokenizer is None:
            raise ModelError(f"{self.target.name} has no tokenizer.json, so it cannot read a task.")
        self.tokenizer, self.seed = self.target.tokenizer, seed
        is_checkpoint = isinstance(draft, str) and draft not in ("lookup", "mtp")
        self.draft = load(str(draft)) if is_checkpoint else draft
        self.batch_size = int(batch_size) if str(batch_size).isdecimal() else batch_size
        check_whole("batch_size", self.batch_size, least=1)
        check_whole("max_length", max_length or 2, least=2)
        self.max_length = min(max_length or self.target.context_length, self.target.context_length)

    @property
    def eot_token_id(self) -> int:
        return (*self.tokenizer.end_tokens, *self.target.stop_tokens)[0]

    @property
    def prefix_token_id(self) -> int:
        """What stands before a text that has no context."""
        start = self.tokenizer.start_token
        return self.eot_token_id if start is None else start

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.digest.hex()

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> Ids:
        if add_special_tokens is False:
            return self.tokenizer.encode_continuation(string)
        return self.tokenizer.encode(string)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.tokenizer.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        ids = self.tokenizer.encode(chat_history, continue_final_message=not add_generation_prompt)
        return self.tokenizer.decode(ids)

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], Ids, Ids]], **_: object
    ) -> list[tuple[float, bool]]:
        scores = self._score([(context, rest) for _, context, rest in requests])
        return [(sum(found.logprobs), found.is_greedy) for found in scores]

    def loglikelihood_rolling(self, requests: list[Instance], **_: object) -> list[float]:
        """A text longer than `max_length` is read in windows, which score each token once."""
        texts = []
        for request in requests:
            ids = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
            texts.append(list(map(make_disjoint_window, windows)))
        scores = iter(self._score([window for windows in texts for window in windows]))
        return [sum(sum(next(scores).logprobs) for _ in windows) for windows in texts]

    def generate_until(self, requests: list[Instance], **_: object) -> list[str]:
        """Requests with the same options are decoded as one job."""
        groups, texts = dict[str, list[int]](), dict[int, str]()
        for index, request in enumerate(requests):
            groups.setdefault(json.dumps(request.args[1], sort_keys=True), []).append(index)
        for given, indices in groups.items():
            options = _options(json.loads(given))
            if (room := self.max_length - options["max_new_tokens"]) < 1:
                raise OptionError(f"max_gen_toks must be less than max_length, {self.max_length}.")
            contexts = [self.tok_encode(requests[index].args[0])[-room:] for index in indices]
            outs = generate_batch(
                self.target,
                [context or [self.prefix_token_id] for context in contexts],
                draft=self.draft,
                batch_size=int(self.batch_size),
                seed=self.seed + indices[0],
                **options,
            )
            texts |= {index: out.text for index, out in zip(indices, outs, strict=True)}
        return [texts[index] for index in range(len(requests))]

    def _score(self, pairs: Sequence[tuple[Ids, Ids]]) -> list[Score]:
        contexts = []
        for context, rest in pairs:
            if len(rest) > self.max_length:
                raise PromptError(
                    f"A continuation has more than max_length={self.max_length} tokens."
                )
            contexts.append((context or [self.prefix_token_id])[len(rest) - self.max_length - 1 :])
        return score(self.target, contexts, [x for _, x in pairs], batch_size=int(self.batch_size))


def _options(given: dict[str, Any]) -> dict[str, Any]:
    """The harness's arguments as those of `generate`, which refuses any that it does not know."""
    options = dict(normalize_gen_kwargs(given))
    del options["do_sample"]  # the harness has set the temperature to 0 where it is false
    stops = [stop for stop in options.pop("until") if stop]
    budget = options.pop("max_gen_toks")
    return options | {"stop": stops, "max_new_tokens": budget}
