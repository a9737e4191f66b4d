"""The bodies of OpenAI's requests, checked and turned into the options of `generate`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from specjax.errors import OptionError
from specjax.generation.request import Prompt

_MOST_CHOICES, _MOST_TOP_LOGPROBS = 128, 20
"""OpenAI's own limits."""
_MOST_STOPS, _LONGEST_STOP, _MOST_BIASES = 64, 1024, 1024
"""Well above OpenAI's limits. Each stop and each bias slows the rounds of the whole batch."""
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
"""Fields that change no completion."""
_LLAMA_CPP = {"repeat_penalty", "repeat_last_n"}
"""Clients that suit several servers send these beside `repetition_penalty`."""
_SAME_NAME = {"temperature", "min_p", "stop", "logit_bias", "regex"}
_SAME_NAME |= {"presence_penalty", "frequency_penalty", "repetition_penalty"}

Stop = Annotated[str, Field(max_length=_LONGEST_STOP)]
Top = Annotated[int, Field(ge=0, le=_MOST_TOP_LOGPROBS)]
Budget = Annotated[int, Field(ge=1)]
Id = Annotated[int, Field(strict=True)]


class _Part(BaseModel):
    """A field that is null counts as left out, and one that is unknown is refused."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        ignored = _IGNORED | (_LLAMA_CPP if "repetition_penalty" in given else set())
        return {name: x for name, x in given.items() if x is not None and name not in ignored}


class _StreamOptions(_Part):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class _NamedSchema(_Part):
    name: str = ""
    description: str = ""
    strict: bool = True
    value: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    def as_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise OptionError("A response_format of the type json_schema needs a json_schema.")
        return self.json_schema.value


class Body(_Part):
    """What the two routes share. From `top_k` on, the fields are vLLM's additions."""

    model: str
    n: Annotated[int, Field(ge=1, le=_MOST_CHOICES)] = 1
    max_tokens: Budget | None = None
    temperature: float = 1.0
    top_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Annotated[dict[int, float], Field(max_length=_MOST_BIASES)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=_MOST_STOPS)] | None = None
    seed: int | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    min_tokens: Annotated[int, Field(ge=0)] = 0
    regex: str | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            fault = error.errors()[-1]  # of a union's, that of the fullest form
            place = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))
            unknown = fault["type"] == "extra_forbidden"
            reason = "This server does not support it" if unknown else fault["msg"]
            raise OptionError(f"{place or 'The body':.200}: {reason}.") from None

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def likeliest(self) -> int | None:
        """How many top logprobs to report, or None for no logprobs at all."""
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        budget = {"max_new_tokens": self.max_tokens} if self.max_tokens else {}
        return budget | {
            **self.model_dump(include=_SAME_NAME),
            "top_k": 1 if self.top_p == 0 else max(0, self.top_k),
            "top_p": self.top_p or None,
            "min_new_tokens": self.min_tokens,
            "seed": None if self.seed is None else self.seed % 2**64,  # OpenAI's may be negative
            "json_schema": self.response_format.as_schema(),
            "top_logprobs": self.likeliest() or 0,
        }


class TextBody(Body):
    prompt: str | list[Id] | list[str | list[Id]]
    max_tokens: Budget = 16
    logprobs: Top | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and not all(type(x) is int for x in self.prompt)
        if several and len(self.prompt) * self.n > _MOST_CHOICES:
            raise OptionError(f"The prompts times n must be at most {_MOST_CHOICES}.")
        return list(self.prompt) if several else [self.prompt]

    def likeliest(self) -> int | None:
        return self.logprobs


class _Function(BaseModel):
    name: str
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Budget | None = None
    logprobs: bool = False
    top_logprobs: Top = 0
    tools: list[dict[str, Any]] = []
    """They reach the template as they were sent, in the order of their keys too."""
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False

    def prompts(self) -> list[Prompt]:
        return [self.messages]

    def likeliest(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise OptionError("top_logprobs needs logprobs to be true.")
        return self.top_logprobs if self.logprobs else None

    def functions(self) -> list[_Function]:
        """Those that the model may call."""
        try:
            offered = [_Tool.model_validate(tool).function for tool in self.tools]
        except ValidationError:
            raise OptionError(
                'A tool must be {"type": "function", "function": {"name": ...}}.'
            ) from None
        if isinstance(choice := self.tool_choice, _Tool):
            return [each for each in offered if each.name == choice.function.name]
        return [] if choice == "none" else offered

    def options(self) -> dict[str, Any]:
        options, tools = super().options(), {"tools": self.tools} if self.functions() else {}
        if self.max_completion_tokens:
            options["max_new_tokens"] = self.max_completion_tokens
        if self.tool_choice not in ("none", "auto"):
            options["json_schema"] = self._call_schema()
        return options | {
            "template_args": self.chat_template_kwargs | tools,
            "continue_final_message": self.continue_final_message,
        }

    def _call_schema(self) -> dict[str, Any]:
        """One call as bare JSON. An `$id` lets each function's references stay its own."""
        if not (functions := self.functions()):
            raise OptionError("tool_choice asks for a call, but tools has no such function.")
        calls = []
        for index, function in enumerate(functions):
            arguments = {
                "$id": f"urn:tool:{index}",
                "type": "object",
                **(function.parameters or {}),
            }
            fields = {"name": {"const": function.name}, "arguments": arguments}
            closed = {"required": list(fields), "additionalProperties": False}
            calls.append({"type": "object", "properties": fields, **closed})
        return {"anyOf": calls}
