"""Chat templates, in the dialect of Jinja that Hugging Face checkpoints are written in."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from specjax.errors import ModelError, OptionError, PromptError

Messages = Sequence[Mapping[str, Any]]

_TOOL_ROLES = "tool", "ipython"
"""The roles of a tool's result, whose content may be any JSON and not only text."""


def as_chat(prompt: str | Messages) -> Messages:
    """Wraps text as one message from the user, and leaves messages as they are."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def render(
    templates: Mapping[str, str], messages: Messages, special: Mapping[str, str], arguments: object
) -> str:
    """Renders a conversation as text that ends where the assistant's reply begins.

    `special` has the special tokens by name, such as `eos_token`, and `arguments` is the user's
    `template_args`.
    """
    check_messages(messages)
    if not isinstance(arguments := {} if arguments is None else arguments, Mapping):
        raise OptionError(f"template_args must be a dict, not {arguments!r:.80}.")
    with_tools = arguments.get("tools") is not None and "tool_use" in templates
    compiled, variables = _compile(templates["tool_use" if with_tools else "default"])
    _check_arguments(arguments, variables - {"messages"})
    defaults = {"tools": None, "documents": None, "add_generation_prompt": True, **special}
    try:
        return compiled.render({**defaults, **arguments}, messages=list(map(_join_parts, messages)))
    except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError, LookupError) as error:
        raise PromptError(f"The model's chat template refused the messages: {error}") from error


def check_messages(messages: Messages) -> None:
    """Refuses messages with no role or no content, which a template would silently leave out."""
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise PromptError(f"Message {number} needs a 'role' and a 'content': {message!r:.80}")
        kinds = str | list | Mapping if message["role"] in _TOOL_ROLES else str | list
        if not isinstance(message.get("content"), kinds) and not message.get("tool_calls"):
            raise PromptError(f"Message {number} needs text as its 'content': {message!r:.80}")
    if not any(message.get("content") for message in messages):
        raise PromptError("The prompt is empty. Give at least one message with some content.")


def _check_arguments(arguments: Mapping[str, Any], variables: set[str]) -> None:
    for name, value in arguments.items():
        if name not in variables and value is not None:
            raise OptionError(
                f"The model's chat template would ignore {name!r} in template_args. "
                f"It reads only: {', '.join(sorted(variables)) or 'the messages'}."
            )
    for name in "tools", "documents":
        items = arguments.get(name) or []
        if not isinstance(items, list | tuple) or not all(isinstance(x, Mapping) for x in items):
            raise OptionError(f"{name} must be a list of dicts, not {items!r:.80}.")


def _join_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Turns content that is a list of text parts, as in OpenAI's API, into one string."""
    if not isinstance(parts := message.get("content"), list):
        return message
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        if message["role"] in _TOOL_ROLES:
            return message
        raise PromptError(f"A message's content can only have text parts, not {parts!r:.80}.")
    return {**message, "content": "".join(part["text"] for part in parts)}


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for trainers, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@functools.lru_cache(maxsize=16)
def _compile(template: str) -> tuple[jinja2.Template, set[str]]:
    """Returns the compiled template, and the names of the variables that it reads."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        variables = jinja2.meta.find_undeclared_variables(environment.parse(template))
        return environment.from_string(template), variables
    except jinja2.TemplateSyntaxError as error:
        raise ModelError(
            f"The model's chat template is not valid (line {error.lineno}: {error.message}). "
            "Mend it, or give the prompt as raw text."
        ) from error


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
