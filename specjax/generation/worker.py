"""An engine's thread, which alone touches the scheduler, and the queue that leads to it."""

import itertools
import threading
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from specjax.constraints import Constraint
from specjax.errors import BusyError, CancelledError, OptionError
from specjax.generation.completion import Piece
from specjax.generation.decoding import Decoding
from specjax.generation.job import ROUNDS
from specjax.generation.request import Request
from specjax.generation.scheduler import REMEDY, Scheduler
from specjax.generation.submission import Submission
from specjax.machine import allocating

_CPU_SECONDS, _ACCELERATOR_SECONDS = 0.15, 0.02
"""Rounds are dispatched for about this long at a time, so that the return to Python is a small
share of it. A new request may wait that long to start."""


class Version(NamedTuple):
    """The models between two updates."""

    number: int
    decoding: Decoding


@dataclass
class _Group:
    """The samples of one prompt, which share its grammar."""

    version: Version
    submissions: list[Submission] = field(default_factory=list)
    grammar: Future[tuple[Constraint, bool]] | None = None

    def compile_grammar(self, request: Request) -> tuple[Constraint, bool]:
        if request.compile_grammar is None or all(each.done for each in self.submissions):
            raise CancelledError("The request was cancelled.")
        return request.compile_grammar()


class _Ticket(NamedTuple):
    request: Request
    submission: Submission
    group: _Group


class Worker:
    """The lock guards the queue, and is never held while the device works."""

    def __init__(self, size: int, max_waiting: int, version: Version) -> None:
        self._latest = self._current = version
        self._size, self._max_waiting = size, max_waiting
        self._changed, self._indices = threading.Condition(), itertools.count()
        self._queue: dict[int, _Ticket] = {}
        self._scheduled: dict[int, Submission] = {}
        self._scheduler = self._new_scheduler(None)
        self._rounds, self._closing = 1, False
        self._grammars = ThreadPoolExecutor(1, "specjax grammars")
        self._thread = threading.Thread(target=self._work, name="specjax engine", daemon=True)
        self._thread.start()

    @property
    def unfinished(self) -> list[Submission]:
        with self._changed:
            queued = (ticket.submission for ticket in self._queue.values())
            return [each for each in (*self._scheduled.values(), *queued) if not each.done]

    def add(self, requests: list[Request], version: Version) -> list[Submission]:
        """Takes all of one prompt's samples, or none."""
        if len(requests) > (most := self._size + self._max_waiting):
            raise OptionError(f"n must be at most {most}, the batch_size and max_waiting together.")
        with self._changed:
            if self._closing:
                raise OptionError("This engine is closed. Make a new one.")
            if len(self.unfinished) + len(requests) > most:
                raise BusyError(
                    f"The engine's queue is full, at max_waiting={self._max_waiting}. Try again "
                    "when a request has ended."
                )
            group = _Group(version)
            group.submissions = [self._enqueue(request, group) for request in requests]
            return list(group.submissions)

    def announce(self, version: Version) -> None:
        with self._changed:
            self._latest = version
            self._changed.notify()

    def close(self, cancel: bool) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        for submission in self.unfinished if cancel else ():
            submission.cancel()
        self._thread.join()
        self._grammars.shutdown(wait=False, cancel_futures=True)

    def _enqueue(self, request: Request, group: _Group) -> Submission:
        index = next(self._indices)
        submission = Submission(group.version.number, lambda: self._wake(dropping=index))
        self._queue[index] = _Ticket(request, submission, group)
        self._changed.notify()
        return submission

    def _wake(self, dropping: int = -1) -> None:
        with self._changed:
            self._queue.pop(dropping, None)
            self._changed.notify()

    def _work(self) -> None:
        """Each error is raised again in the callers that wait, so that none waits for ever."""
        try:
            while self._wait_for_work():
                try:
                    with allocating(f"decoding a batch of {self._size}", REMEDY):
                        self._step()
                except Exception as error:  # it may have used up the batch's state
                    self._scheduler = self._new_scheduler(None)
                    _deliver(error, *self._scheduled.values())
        except BaseException as error:
            with self._changed:
                self._closing = True
                _deliver(error, *self.unfinished)
        self._scheduler = self._new_scheduler(None)  # which frees the caches

    def _wait_for_work(self) -> bool:
        """False once the engine is closed and all its requests have ended."""
        with self._changed:
            while True:
                for index in [index for index, each in self._scheduled.items() if each.done]:
                    del self._scheduled[index]
                    self._scheduler.cancel(index)
                queued = len(self._queue)
                self._schedule()
                if self._scheduled or (self._closing and not self._queue):
                    return bool(self._scheduled)
                if not self._queue and self._latest is not self._current:
                    self._switch_to(self._latest)  # which lets go of the old weights
                if len(self._queue) == queued:
                    self._changed.wait()

    def _schedule(self) -> None:
        """Hands over requests for the free rows. Other models wait until all rows are free."""
        for place, (index, ticket) in enumerate(list(self._queue.items())):
            request, group = ticket.request, ticket.group
            is_near, has_room = place < 2 * self._size, len(self._scheduled) < self._size
            if not (is_near or has_room):
                return
            if request.compile_grammar and is_near and group.grammar is None:
                group.grammar = self._grammars.submit(group.compile_grammar, request)
                group.grammar.add_done_callback(lambda _: self._wake())
            if group.version is not self._current:
                if self._scheduled or index != next(iter(self._queue)):
                    return
                self._switch_to(group.version)
            if has_room and (
                group.grammar.done() if group.grammar else not request.compile_grammar
            ):
                self._hand_over(index, self._queue.pop(index))

    def _hand_over(self, index: int, ticket: _Ticket) -> None:
        request, grammar = ticket.request, ticket.group.grammar
        if grammar and (error := grammar.exception()):
            _deliver(error, ticket.submission)
            return
        own = request._replace(compile_grammar=grammar.result) if grammar else request
        self._scheduler.waiting[index] = own
        self._scheduled[index] = ticket.submission

    def _switch_to(self, version: Version) -> None:
        """New caches, so no prefix outlives the weights that read it."""
        is_alike, self._current = version.decoding.is_like(self._current.decoding), version
        self._scheduler = self._new_scheduler(self._scheduler if is_alike else None)

    def _new_scheduler(self, like: Scheduler | None) -> Scheduler:
        """With the shapes of an earlier one, it compiles nothing."""
        shapes, answers = (like.shapes, like.answers) if like else (None, None)
        decoding = self._current.decoding
        return Scheduler(
            decoding, self._size, shapes, streams=True, interleaves=True, answers=answers
        )

    def _step(self) -> None:
        start, events = perf_counter(), self._scheduler.step(self._rounds)
        on_cpu = self._current.decoding.target.placement.platform == "cpu"
        wanted = _CPU_SECONDS if on_cpu else _ACCELERATOR_SECONDS
        fitting = self._rounds * wanted / (perf_counter() - start)
        self._rounds = max(1, min(int(fitting), 2 * self._rounds, ROUNDS))
        for index, outcome in events:
            _deliver(outcome, self._scheduled[index])


def _deliver(outcome: Piece | BaseException, *submissions: Submission) -> None:
    """A caller may keep an error for long, so its frames must let go of the caches."""
    error = None if isinstance(outcome, Piece) else outcome
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    for submission in submissions:
        submission._deliver(outcome)
