"""One HTTP request's completions, from their submission to the reply's last byte."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Sequence

from specjax.generation.completion import Completion, Piece
from specjax.generation.submission import Submission
from specjax.server.choices import Choice, Json, new_id
from specjax.server.faults import describe


class Exchange:
    """It has a submission for each of its choices."""

    def __init__(
        self, model: str, submissions: Sequence[Submission], choices: Sequence[Choice], n: int
    ) -> None:
        self.submissions, self._choices, self._n = submissions, choices, n
        self._head = {
            "id": new_id(choices[0].id_prefix),
            "created": int(time.time()),
            "model": model,
        }

    def cancel(self) -> None:
        for submission in self.submissions:
            submission.cancel()

    async def whole(self) -> Json:
        completions = [await submission for submission in self.submissions]
        choices = [own.whole(x) for own, x in zip(self._choices, completions, strict=True)]
        kind, usage = self._choices[0].kinds[0], self._usage(completions)
        return self._head | {"object": kind, "choices": choices, "usage": usage}

    async def events(self, with_usage: bool) -> AsyncIterator[str]:
        """Server-sent events. A failure before the first is raised, and a later one is an event."""
        head, started = self._head | {"object": self._choices[0].kinds[1]}, False
        try:
            async for index, piece in self._pieces():
                started = True
                yield _event(head | {"choices": [self._choices[index].delta(piece)]})
            usage = self._usage([submission.result() for submission in self.submissions])
        except Exception as error:
            if not started:
                raise
            yield _event(describe(error)[1])
            return
        if with_usage:
            yield _event(head | {"choices": [], "usage": usage})
        yield "data: [DONE]\n\n"

    async def _pieces(self) -> AsyncIterator[tuple[int, Piece]]:
        """Those of all the choices, as they come."""
        arrivals = asyncio.Queue[tuple[int, Piece | Exception]]()

        async def forward(index: int, submission: Submission) -> None:
            try:
                async for piece in submission:
                    arrivals.put_nowait((index, piece))
                submission.result()
            except Exception as error:
                arrivals.put_nowait((index, error))

        tasks = [asyncio.create_task(forward(*each)) for each in enumerate(self.submissions)]
        left = len(tasks)
        while left:
            index, outcome = await arrivals.get()
            if isinstance(outcome, Exception):
                raise outcome
            left -= outcome.completion is not None
            yield index, outcome

    def _usage(self, completions: Sequence[Completion]) -> Json:
        """A prompt counts once, however many samples it has."""
        firsts = [completion.stats for completion in completions[:: self._n]]
        read, new = sum(x.prompt_tokens for x in firsts), sum(len(x.tokens) for x in completions)
        details = {"cached_tokens": sum(x.cached_tokens for x in firsts)}
        counts = {"prompt_tokens": read, "completion_tokens": new, "total_tokens": read + new}
        return counts | {"prompt_tokens_details": details}


def _event(document: Json) -> str:
    """JSON in ASCII has no character that a client could take for the end of a line."""
    return f"data: {json.dumps(document)}\n\n"
