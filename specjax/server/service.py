"""From the body of a request to its submissions in the engine."""

from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException

from specjax.generation.engine import Engine
from specjax.generation.reasoning import first_phase
from specjax.generation.request import encode
from specjax.generation.submission import Submission
from specjax.grammar.phases import REASONING
from specjax.models import as_target
from specjax.server.bodies import Body, ChatBody
from specjax.server.choices import ChatChoice, Choice, TextChoice
from specjax.server.exchange import Exchange
from specjax.text.chat import ChatOptions
from specjax.text.replies import ReplyFormat


@dataclass(frozen=True)
class Service:
    engine: Engine
    name: str
    """What clients call the model."""
    splits_reasoning: bool = True

    def require_model(self, name: str) -> None:
        if name != self.name:
            message = f"There is no model {name!r:.200} here. This server has {self.name!r}."
            raise HTTPException(HTTPStatus.NOT_FOUND, message)

    def start(self, kind: type[Body], content: bytes) -> tuple[Body, Exchange]:
        """Submits all of a request's completions or none. It encodes, and so it blocks."""
        body, submissions = kind.parse(content), list[Submission]()
        self.require_model(body.model)
        options = body.options()
        try:
            for prompt in body.prompts():
                submissions += self.engine.submit_group(prompt, body.n, **options)
            choices = self._choices(body, options, len(submissions))
        except BaseException:
            for submission in submissions:
                submission.cancel()
            raise
        return body, Exchange(self.name, submissions, choices, body.n)

    def _choices(self, body: Body, options: dict[str, Any], count: int) -> list[Choice]:
        target, with_logprobs = as_target(self.engine.target), body.likeliest() is not None
        tokenizer = target.tokenizer
        assert tokenizer is not None
        if not isinstance(body, ChatBody):
            return [TextChoice(index, tokenizer, with_logprobs) for index in range(count)]
        form = ReplyFormat(tools={function.name for function in body.functions()})
        if self.splits_reasoning and tokenizer.reasoning:
            chat = ChatOptions.of(options)
            phase = first_phase(target, body.messages, encode(target, body.messages, chat), chat)
            form = form._replace(markers=tokenizer.reasoning, is_reasoning=phase == REASONING)
        many = body.parallel_tool_calls
        return [ChatChoice(index, tokenizer, with_logprobs, form, many) for index in range(count)]
