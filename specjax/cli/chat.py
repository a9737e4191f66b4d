"""`specjax generate --chat`."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import specjax
from specjax.cli.output import note
from specjax.cli.pair import Pair
from specjax.cli.printing import print_stream
from specjax.text.chat import Messages, as_chat


def converse(pair: Pair, opening: str | None, options: Any, show_drafts: bool) -> None:
    """Answers each line of standard input in turn, keeping the earlier turns in the cache."""
    if not pair.chats:
        raise specjax.OptionError("--chat needs a target with a chat template, and this has none.")
    model, draft = pair.fetched(pair.prepare([as_chat(opening or "Hello")], options)).load()
    messages: Messages = []
    cache, colours = specjax.PromptCache(), model.tokenizer if show_drafts else None
    for line in itertools.chain([opening] if opening else [], _lines()):
        if line.strip() == "/clear":
            messages = []
            continue
        asked = [*messages, *as_chat(line)]
        try:
            pieces = specjax.stream(model, asked, draft=draft, cache=cache, **options)
            with contextlib.closing(pieces):
                out = print_stream(pieces, colours)
        except KeyboardInterrupt:
            note("\nStopped. That turn is left out of the conversation.")
        except specjax.PromptError as error:
            if not sys.stdin.isatty():
                raise
            note(f"Error: {error} Send /clear to start the conversation again.")
        else:
            messages = [*asked, {"role": "assistant", "content": out.text}]
            note(_summary(out))


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        note("Ctrl-C stops an answer, /clear starts again, and Ctrl-D ends.")
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` its editing keys)
    with contextlib.suppress(EOFError):
        while True:
            try:
                line = input("> " if interactive else "")
            except UnicodeDecodeError:
                raise specjax.PromptError("Standard input is not UTF-8 text.") from None
            if line.strip():
                yield line


def _summary(out: specjax.Completion) -> str:
    stats = out.stats
    return (
        f"[{stats.new_tokens} tokens ({out.finish_reason}) at {stats.tokens_per_second:.1f} a "
        f"second; {stats.cached_tokens} of {stats.prompt_tokens} prompt tokens were cached]"
    )
