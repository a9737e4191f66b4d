"""Any number of prompts through a batch of a fixed size."""

from collections import deque
from collections.abc import Container, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

import jax
import numpy as np

from specjax import draft, verify
from specjax.constraints.batch import largest
from specjax.decode.inputs import has_emitted
from specjax.errors import NumericalError
from specjax.generation import cache
from specjax.generation.batch import DeviceBatch
from specjax.generation.capacity import bucket, longest
from specjax.generation.completion import Piece
from specjax.generation.policies import JobPolicy, job_policy
from specjax.generation.request import Request
from specjax.generation.settings import chosen_policy
from specjax.generation.sharing import agree_on_requests
from specjax.generation.transcript import Transcript
from specjax.machine import allocating
from specjax.models import Model, as_target
from specjax.pytrees import check_pytrees
from specjax.sampling import Options
from specjax.sampling.options import stack
from specjax.sampling.values import check_whole

Failures = dict[int, NumericalError]

ROUNDS = 16
"""Rounds between returns to Python, which is when Ctrl-C is heard: a few seconds on a CPU."""


class Job:
    """Making one checks its input; `run` does the work."""

    def __init__(
        self,
        target: Model,
        requests: Sequence[Request],
        batch_size: int,
        settings: Mapping[str, Any],
    ) -> None:
        check_whole("batch_size", batch_size, least=1)
        self._model, self._target = target, as_target(target)
        hosts, ways = self._target.placement.hosts, self._target.placement.ways("batch")
        size = min(hosts.first(int, batch_size), len(requests))
        self._size = size + -size % ways if size > 1 else size
        self._requests = agree_on_requests(hosts, requests)
        self._largest = largest(request.constraint for request in requests)
        self._cache = settings.get("cache") if self._target.rewinds else None
        self._drafter = draft.drafter(settings.get("draft"), target)
        self._policy = chosen_policy(settings)
        self._verifier = verify.verifier(settings.get("verifier", "block"))
        check_pytrees(target=self._target, draft=self._drafter, verifier=self._verifier)
        hosts.require_alike("drafts, verifiers or num_draft", self._outline)

    def _outline(self) -> tuple[object, ...]:
        """What must be the same on every host, for all to compile the same round."""
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves((self._drafter, self._policy))]
        rule = getattr(getattr(self._verifier, "judge", None), "__name__", None)
        kinds = [type(each).__name__ for each in (self._drafter, self._verifier, self._policy)]
        return shapes, kinds, rule

    def run(
        self, rounds: int = ROUNDS, skip: Container[int] = (), failures: Failures | None = None
    ) -> Generator[tuple[int, Piece]]:
        """Yields each prompt's index and its new piece, at least every `rounds` rounds.

        Given `failures`, a prompt that meets NaN is put there, and the others go on.
        """
        waiting = deque(index for index in range(len(self._requests)) if index not in skip)
        if not waiting:
            return
        table = stack([request.options for request in self._requests])
        loan = cache.Loan(self._cache or cache.PromptCache(), (self._target, self._drafter))
        batch, remedy = None, "Lower max_new_tokens, top_logprobs or batch_size."
        try:
            with allocating(f"decoding a batch of {self._size}", remedy):
                batch = self._device_batch(table, loan)
                yield from self._decode(batch, table, waiting, rounds, failures)
        finally:
            if self._cache:
                loan.give_back(loan.state if batch is None else batch.state)

    def _device_batch(self, table: Options, loan: cache.Loan) -> DeviceBatch:
        if loan.state is not None and len(loan.state.lengths) != self._size:
            loan.state = None
        batch = DeviceBatch(
            self._target,
            self._drafter,
            self._verifier,
            _select(table, np.zeros(self._size, int)),
            bucket(longest(self._requests), self._target),
            self._make_policy,
            self._largest,
            loan.state,
        )
        loan.state = None  # or caches that have been outgrown would be held beside the new ones
        return batch

    def _make_policy(self) -> JobPolicy:
        if self._drafter is None:
            return JobPolicy()
        return job_policy(self._policy, self._model, self._drafter, self._size)

    def _decode(
        self,
        batch: DeviceBatch,
        table: Options,
        waiting: deque[int],
        rounds: int,
        failures: Failures | None,
    ) -> Iterator[tuple[int, Piece]]:
        busy: dict[int, Transcript] = {}
        while waiting or busy:
            batch.get_ready()
            idle = [row for row in range(self._size) if row not in busy][: len(waiting)]
            busy |= {row: self._start(batch, row, waiting.popleft()) for row in idle}
            held = np.array([busy[row].index if row in busy else -1 for row in range(self._size)])
            # One round times a first token, and lets no row run past a stop string.
            brief = idle or any(self._requests[each.index].stop for each in busy.values())
            start = perf_counter()
            state = batch.advance(_select(table, held), 1 if brief else rounds)
            end = perf_counter()
            for row, transcript in list(busy.items()):
                transcript.add_time(start, end, batch.compile_seconds)
                try:
                    piece = transcript.update(state, row, batch.top_logprobs)
                except NumericalError as error:
                    if failures is None:
                        raise
                    failures[busy.pop(row).index] = error
                    continue
                if piece.completion:
                    del busy[row]
                yield transcript.index, piece

    def _start(self, batch: DeviceBatch, row: int, index: int) -> Transcript:
        request = self._requests[index]
        lossy = self._drafter is not None and not self._verifier.exact
        cached = cache.cached_tokens(batch.state, row, request.tokens) if self._cache else 0
        known = {"cached_tokens": cached, "lossy": lossy}
        unknown = {"distance": None} if lossy and not has_emitted(self._verifier) else {}
        transcript = Transcript(index, request, self._target.tokenizer, known | unknown)
        batch.fill(row, request, cached)
        return transcript


def _select(table: Options, held: np.ndarray) -> Options:
    """The options of the request that each row holds.

    An idle row, -1, gets no budget. That ends a row which a stop string has ended on the host.
    """
    options = jax.tree.map(lambda column: column[held], table)
    return replace(options, max_new_tokens=np.where(held < 0, 0, options.max_new_tokens))
