"""A file of a provider's completions, which a stopped run takes up again."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from specjax.errors import EndpointError, OptionError, PromptError
from specjax.generation import PerPrompt
from specjax.generation.records import Records, open_records
from specjax.generation.settings import row_settings
from specjax.grammar.checking import as_text, validator
from specjax.measure.auditing.records import tool_schemas
from specjax.measure.endpoint.client import (
    KEY_ENV,
    CapReachedError,
    Client,
    RefusedError,
    ThisPromptError,
)
from specjax.sampling import Options
from specjax.sampling.values import count, real
from specjax.text.chat import Messages, check_messages

Progress = Callable[[Iterable[Any], int, int], Iterable[Any]]

_PATIENCE = 3
"""Prompts that may fail one after another, at every temperature."""


class IncompleteError(EndpointError):
    """Every prompt was asked, and some got no completion."""


def collect(
    endpoint: str,
    model: str,
    prompts: Sequence[str | Messages],
    out: str | Path,
    *,
    temperatures: Sequence[float] = (1.0,),
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    max_new_tokens: int = 256,
    json_schema: Any = None,
    tools: Any = None,
    key_env: str = KEY_ENV,
    timeout: float = 120.0,
    retries: int = 4,
    max_requests: int = 500,
    progress: Progress | None = None,
) -> int:
    """Asks for each prompt at each temperature, and appends the records that `out` lacks.

    A string goes to the text API and messages to the chat API. A filter is sent, and claimed, only
    if it is given. `max_requests` counts retries too. Returns how many that cap left unasked.
    `json_schema` is sent as a `response_format`. It and `tools` may be `PerPrompt`.
    """
    filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    _check(prompts, temperatures, filters | {"max_new_tokens": max_new_tokens})
    real("timeout", timeout, " above 0", lambda seconds: (seconds > 0) & (seconds < 1e6))
    count("retries", retries, least=0), count("max_requests", max_requests, least=1)
    # The temperatures take turns to go first, since a provider may cache the prompt.
    turns = len(temperatures)
    heats = [
        float(temperatures[(i + j) % turns]) for i in range(len(prompts)) for j in range(turns)
    ]
    asked = [prompt for prompt in prompts for _ in range(turns)]
    shared = {"model": model, "max_tokens": max_new_tokens}
    shared |= {name: value for name, value in filters.items() if value is not None}
    forms = [form for form in _forms(prompts, json_schema, tools) for _ in range(turns)]
    bodies = [shared | _body(*parts) for parts in zip(asked, heats, forms, strict=True)]
    with Client(endpoint, key_env, timeout, retries, max_requests) as client:
        setup = {"endpoint": client.name, "model": model, "temperature": PerPrompt(heats)}
        setup |= filters | {"max_new_tokens": max_new_tokens}
        setup |= {name: PerPrompt([form[name] for form in forms]) for name in forms[0]}
        with open_records(Path(out), asked, setup) as records:
            steps = _ask(client, bodies, records, _PATIENCE * turns)
            try:
                shown = progress(steps, len(records), len(asked)) if progress else steps
                if failures := [error for error in shown if error]:
                    raise (IncompleteError if records else EndpointError)(failures[-1])
                if not records:
                    raise EndpointError("The cap on requests was reached with no completion.")
            except EndpointError as error:
                raise type(error)(
                    f"{error} {out} has {len(records)} of the {len(asked)} completions. Run it "
                    "again to ask for the rest."
                ) from None
            records.sort()
    return len(asked) - len(records)


def _forms(prompts: Sequence[Any], json_schema: Any, tools: Any) -> Iterator[dict[str, Any]]:
    """Each prompt's schema and tools."""
    given = {"json_schema": json_schema, "tools": tools}
    for name, value in given.items():
        if isinstance(value, PerPrompt) and len(value.values) != len(prompts):
            raise OptionError(f"{name} has {len(value.values)} values for {len(prompts)} prompts.")
    for index, prompt in enumerate(prompts):
        try:
            yield _checked_form(prompt, row_settings(given, index))
        except (OptionError, PromptError) as error:
            raise type(error)(f"Prompt {index}: {error}") from None


def _checked_form(prompt: Any, form: dict[str, Any]) -> dict[str, Any]:
    if form["json_schema"] is not None:
        form["json_schema"] = json.loads(as_text(form["json_schema"]))
        validator(form["json_schema"])
    if form["tools"] and isinstance(prompt, str):
        raise OptionError("The text API takes no tools. Give chat messages.")
    for schema in tool_schemas(form).values():
        validator(schema)
    return form


def _body(prompt: Any, temperature: float, form: Mapping[str, Any]) -> dict[str, Any]:
    body = {"prompt" if isinstance(prompt, str) else "messages": prompt, "temperature": temperature}
    if (schema := form["json_schema"]) is not None:
        named = {"name": "response", "schema": schema}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    return body | ({"tools": form["tools"]} if form["tools"] else {})


def _ask(
    client: Client, bodies: list[dict[str, Any]], records: Records, patience: int
) -> Iterator[EndpointError | None]:
    """Yields each one's failure. On a second run, those that failed before go last."""
    missing = [index for index in range(len(bodies)) if index not in records]
    last, streak = max((i for i in range(len(bodies)) if i in records), default=-1), 0
    for index in sorted(missing, key=lambda index: index < last):
        try:
            records.append(index, client.complete(bodies[index]))
        except CapReachedError:
            return
        except EndpointError as error:
            streak += not (isinstance(error, ThisPromptError) and records)
            if isinstance(error, RefusedError) or streak == patience:
                raise
            logging.getLogger("specjax").info(f"Completion {index} is left out: {error}")
            yield error
        else:
            streak = 0
            yield None


def _check(prompts: Any, temperatures: Any, options: Mapping[str, Any]) -> None:
    if not isinstance(prompts, list | tuple) or not prompts:
        raise PromptError(f"collect takes a list of prompts, not {prompts!r:.80}.")
    for prompt in prompts:
        if not isinstance(prompt, str):
            check_messages(prompt if isinstance(prompt, list | tuple) else [prompt])
    if not isinstance(temperatures, list | tuple) or not temperatures:
        raise OptionError(f"temperatures must be a list of numbers, not {temperatures!r}.")
    off: Any = {"top_k": 0} if options["top_k"] == -1 else {}
    for temperature in temperatures:
        Options(temperature=temperature, **{**options, **off}).checked()
