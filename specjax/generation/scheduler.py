"""The host's loop: requests wait in a queue, take the rows of one batch, and leave as they end."""

import functools
import itertools
import operator
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from specjax.decode import State
from specjax.decode.prefill import chunk_size
from specjax.draft.lookup import memory_size
from specjax.errors import ModelError, NumericalError, OptionError, SpecjaxError
from specjax.generation.answers import Answers
from specjax.generation.batch import DeviceBatch, can_grow
from specjax.generation.completion import Piece
from specjax.generation.decoding import Decoding, Shapes
from specjax.generation.prefixes import LEAST_GAIN, Prefixes, Start, shared_length
from specjax.generation.request import Request
from specjax.generation.transcript import Transcript
from specjax.machine import allocating
from specjax.sampling import Options

REMEDY = "Lower max_new_tokens, top_logprobs or batch_size."

Events = list[tuple[int, Piece | SpecjaxError]]
"""Each request's index, with its new piece or with the error that ended it."""


@dataclass
class _Row:
    request: Request
    transcript: Transcript
    read: int
    """How many of the prompt's tokens the caches hold."""
    compiled_earlier: float
    """The seconds of compiling that it did not wait for."""
    is_writing: bool = False


class Scheduler:
    """Whoever holds one calls `step` until nothing is left. It is for one thread at a time.

    Nothing here depends on the clock, so several hosts that add the same requests stay in step.
    """

    def __init__(
        self,
        decoding: Decoding,
        size: int,
        shapes: Shapes | None = None,
        *,
        earlier: State | None = None,
        shares: bool = True,
        streams: bool = False,
        interleaves: bool = False,
        answers: Answers | None = None,
    ) -> None:
        """Nothing is compiled until the first step.

        Args:
            decoding: The models.
            size: The number of rows.
            shapes: Those to compile for first. They grow when a request needs more.
            earlier: A state of the same models and size, whose caches are taken over.
            shares: Let a prompt start from a prefix that a row holds.
            streams: Give each piece its top logprobs.
            interleaves: Requests come at any time, so read only a chunk of a prompt in each step.
            answers: Earlier ones for lookup to copy from.
        """
        self.shapes, self._decoding, self._size = shapes, decoding, size
        self.answers = answers or Answers(memory_size(decoding.drafter))
        self._shares, self._streams = shares and decoding.target.rewinds, streams
        self._chunk = chunk_size(decoding.target) if interleaves and self._shares else None
        self._earlier, self._prefixes = earlier, Prefixes(size, earlier)
        self._batch: DeviceBatch | None = None
        self._outgrown_seconds = self._compiled_earlier = 0.0
        self._interleaves = interleaves
        self.waiting: dict[int, Request] = {}
        """By index, in the order of arrival. Add to it to ask for a completion."""
        self._rows: dict[int, _Row] = {}
        self._table: tuple[list[Options | None], Options] | None = None

    @property
    def running(self) -> list[int]:
        """The indices of the requests that have a row."""
        return [own.transcript.index for own in self._rows.values()]

    @property
    def state(self) -> State | None:
        return self._earlier if self._batch is None else self._batch.state

    @property
    def _compile_seconds(self) -> float:
        return self._outgrown_seconds + (self._batch.compile_seconds if self._batch else 0)

    def cancel(self, index: int) -> None:
        """Its row is free at once, and keeps what it has read for a later prompt."""
        self.waiting.pop(index, None)
        self._rows = {row: own for row, own in self._rows.items() if own.transcript.index != index}

    def step(self, rounds: int) -> Events:
        """Reads prompts into the free rows, and decodes for up to so many rounds."""
        if self._interleaves:
            self._compiled_earlier = self._compile_seconds
        if self._batch:
            self._batch.get_ready()
        unread = [row for row, own in self._rows.items() if not own.is_writing]
        for row in unread:
            self._read(row)
        before, failures = len(self._rows), self._admit()
        # One round times a first token, and lets no row run past a stop string.
        is_new = unread or len(self._rows) > before
        brief = is_new or any(own.request.stop for own in self._rows.values())
        return failures + self._write(1 if brief else rounds)

    def _admit(self) -> Events:
        """Starts the waiting requests in their order, until one fails or needs the rows to end."""
        for index in list(itertools.islice(self.waiting, self._size)):
            if len(self._rows) == self._size:
                break
            try:
                request = self.waiting[index] = self.waiting[index].due()
                with allocating(f"decoding a batch of {self._size}", REMEDY):
                    if not self._make_room(request):
                        break
            except (OptionError, ModelError) as error:
                del self.waiting[index]
                return [(index, error)]
            if start := self._place(request):
                self._start(index, self.waiting.pop(index), start)
        return []

    def _make_room(self, request: Request) -> bool:
        """Compiles larger shapes if the request needs them. False if the rows must end first."""
        target, batch, old = self._decoding.target, self._batch, self.shapes
        shapes = old and old.grown_for(request, target)
        if batch and shapes is old:
            return True
        outgrown = batch and shapes and shapes.capacity > batch.capacity and not can_grow(target)
        if self._rows and (shapes is None or outgrown):
            return False
        shapes, earlier = shapes or Shapes.of([request], target), self.state
        self._batch = new = DeviceBatch(
            target,
            self._decoding.drafter,
            self._decoding.verifier,
            shapes.table([None] * self._size),
            shapes.capacity,
            functools.partial(self._decoding.make_policy, self._size),
            shapes.largest,
            earlier,
            is_running=bool(self._rows),
            shares=self._shares,
        )
        self.shapes, self._earlier = shapes._replace(capacity=new.capacity), None
        self._outgrown_seconds += batch.compile_seconds if batch else 0
        if earlier and new.capacity > earlier.tokens.shape[1] and not can_grow(target):
            self._prefixes = Prefixes(self._size)
        return True

    def _place(self, request: Request) -> Start | None:
        """None while another row is still reading a prefix that this prompt will share."""
        idle = [row for row in range(self._size) if row not in self._rows]
        if not self._shares:
            return Start(idle[0], idle[0], 0)
        assert self._batch is not None
        earliest, soon = self._batch.earliest(), 0
        start = self._prefixes.start(request.tokens, idle, earliest)
        for row, own in self._rows.items():
            shared = 0 if own.is_writing else shared_length(own.request.tokens, request.tokens)
            soon = max(soon, shared if shared >= earliest[row] else 0)
        return start if soon <= start.length + LEAST_GAIN else None

    def _start(self, index: int, request: Request, start: Start) -> None:
        assert self._batch is not None
        known = self._decoding.known_stats() | {"cached_tokens": start.length}
        tokenizer = self._decoding.target.tokenizer
        if start.source != start.row:
            self._batch.share_prefix(start.source, start.row, start.length)
        transcript = Transcript(index, request, tokenizer, known, self._streams)
        self._rows[start.row] = _Row(request, transcript, start.length, self._compiled_earlier)
        self._read(start.row)

    def _read(self, row: int) -> None:
        """Reads the rest of a row's prompt, or the next chunk of it."""
        assert self._batch is not None
        own = self._rows[row]
        length = len(own.request.tokens)
        end = length if self._chunk is None else min(length, own.read + self._chunk + 1)
        self._batch.fill(row, own.request, own.read, end)
        self._prefixes.hold(row, own.request.tokens[:end])
        own.read, own.is_writing = end - 1, end == length

    def _write(self, rounds: int) -> Events:
        writing = {row: own for row, own in sorted(self._rows.items()) if own.is_writing}
        if not writing:
            return []
        batch, events = self._batch, Events()
        assert batch is not None
        if self.answers.size:
            requests = {own.transcript.index: own.request for own in writing.values()}
            batch.recall(self.answers.memory(requests))
        table, start = self._options_of(writing), perf_counter()
        state = batch.advance(table, rounds)
        end = perf_counter()
        for row, own in writing.items():
            own.transcript.add_time(start, end, self._compile_seconds - own.compiled_earlier)
            events.append((own.transcript.index, self._outcome(row, own, state, batch)))
        return events

    def _options_of(self, writing: dict[int, _Row]) -> Options:
        """The batch's options. Stacking them takes a tenth of a GPU's round, so they are kept."""
        assert self.shapes is not None
        rows = [writing[r].request.options if r in writing else None for r in range(self._size)]
        sources = [self.shapes.options, *rows]
        if self._table is None or any(map(operator.is_not, sources, self._table[0])):
            self._table = sources, self.shapes.table(rows)
        return self._table[1]

    def _outcome(
        self, row: int, own: _Row, state: State, batch: DeviceBatch
    ) -> Piece | SpecjaxError:
        try:
            piece = own.transcript.update(state, row, batch.top_logprobs)
        except NumericalError as error:
            self._prefixes.hold(row, np.zeros(0, np.int32))
            del self._rows[row]
            return error
        text = np.asarray(state.tokens[row, : state.lengths[row]])
        self._prefixes.hold(row, text)
        self.answers.record(own.transcript.index, own.request, text)
        if piece.completion:
            del self._rows[row]
        return piece
