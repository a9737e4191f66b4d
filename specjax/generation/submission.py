"""A request that an engine has taken, as its caller sees it."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any

from specjax.errors import CancelledError
from specjax.generation.completion import Completion, Piece


class Submission:
    """A request in an `Engine`, as `submit` returns it. Any thread or event loop may use it.

    Iterate over it, with `for` or `async for`, to get each `Piece` as it comes. Or wait for the
    `Completion`, with `result()` or `await`. Iteration always starts from the first piece, and
    simply ends if the request is cancelled. Cancelling a task that waits on it cancels it too.

    Attributes:
        version: How many times `Engine.update` had been called when it was submitted. All of its
            tokens come from the models of that time.

    Examples:
        >>> import specjax
        >>> with specjax.Engine(specjax.testing.toy_model(0)) as engine:
        ...     request = engine.submit([0], max_new_tokens=3)
        ...     streamed = [token for piece in request for token in piece.tokens]
        >>> streamed == request.result().tokens
        True
    """

    def __init__(self, version: int, on_cancel: Callable[[], None]) -> None:
        self.version, self._on_cancel = version, on_cancel
        self._changed = threading.Condition()
        self._pieces: list[Piece] = []
        self._end: Completion | BaseException | None = None
        self._wakers: set[Callable[[], object]] = set()

    @property
    def done(self) -> bool:
        """Whether it has ended, failed or been cancelled."""
        return self._end is not None

    def result(self, timeout: float | None = None) -> Completion:
        """Waits for the request to end.

        Args:
            timeout: The most seconds to wait. The request goes on after that.

        Returns:
            The completion.

        Raises:
            CancelledError: If it was cancelled.
            TimeoutError: If it is still running after `timeout`.
            SpecjaxError: If it failed, as `generate` would have.
        """
        with self._changed:
            if not self._changed.wait_for(lambda: self.done, timeout):
                raise TimeoutError(f"The request had not ended after {timeout} seconds.")
        if isinstance(self._end, BaseException):
            raise self._end
        assert self._end is not None
        return self._end

    def cancel(self) -> bool:
        """Stops the request, and frees its row for the next.

        Returns:
            False if it had already ended.
        """
        if stopped := self._deliver(CancelledError("The request was cancelled.")):
            self._on_cancel()
        return stopped

    def __iter__(self) -> Iterator[Piece]:
        seen = 0
        while True:
            with self._changed:
                while not self._has_news(seen):
                    self._changed.wait()
            if not (pieces := self._after(seen)):
                return
            seen += len(pieces)
            yield from pieces

    async def __aiter__(self) -> AsyncIterator[Piece]:
        seen = 0
        while True:
            await self._news(seen)
            if not (pieces := self._after(seen)):
                return
            seen += len(pieces)
            for piece in pieces:
                yield piece

    def __await__(self) -> Generator[Any, None, Completion]:
        async def ending() -> Completion:
            async for _ in self:
                pass
            return self.result()

        return ending().__await__()

    def _deliver(self, outcome: Piece | BaseException) -> bool:
        """For the engine. Returns False, and drops the outcome, if the request has ended."""
        with self._changed:
            if self.done:
                return False
            if isinstance(outcome, Piece):
                self._pieces.append(outcome)
            self._end = outcome.completion if isinstance(outcome, Piece) else outcome
            self._changed.notify_all()
            wakers, self._wakers = self._wakers, set()
        for wake in wakers:
            with contextlib.suppress(RuntimeError):  # its event loop has been closed
                wake()
        return True

    def _has_news(self, seen: int) -> bool:
        return self.done or len(self._pieces) > seen

    def _after(self, seen: int) -> list[Piece]:
        """The pieces not yet seen. Once there are none, a failure is raised."""
        with self._changed:
            pieces, end = self._pieces[seen:], self._end
        if not pieces and isinstance(end, BaseException) and not isinstance(end, CancelledError):
            raise end
        return pieces

    async def _news(self, seen: int) -> None:
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        with self._changed:
            if self._has_news(seen):
                return
            self._wakers.add(lambda: loop.call_soon_threadsafe(arrived.set))
        try:
            await arrived.wait()
        except asyncio.CancelledError:
            self.cancel()
            raise
