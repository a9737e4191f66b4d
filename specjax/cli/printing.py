"""Prints a completion on the terminal as it is generated."""

from collections import deque
from collections.abc import Iterable

import typer

from specjax.generation import Completion, Piece
from specjax.text.tokenizer import TextStream, Tokenizer

_DRAFTED, _CORRECTED = "green", "red"
LEGEND = "Green came from the drafter, red is the target's correction, and the rest is its own."


def print_stream(pieces: Iterable[Piece], colours: Tokenizer | None = None) -> Completion:
    """Prints text as it comes. With a tokenizer, each token has the colour of its source."""
    painter = _Painter(colours) if colours else None
    for piece in pieces:
        print(painter.paint(piece) if painter else piece.text, end="", flush=True)
    print("\n", flush=True)
    assert piece.completion is not None
    return piece.completion


class _Painter:
    """Colours text by where its tokens came from.

    Text that may begin a stop string lags behind its tokens, so each token's colour and length
    wait in a queue.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._stream = TextStream(tokenizer)
        self._waiting: deque[tuple[str | None, int]] = deque()

    def paint(self, piece: Piece) -> str:
        own = _CORRECTED if piece.accepted < piece.drafted else None
        for slot, token in enumerate(piece.tokens):
            colour = _DRAFTED if slot < piece.accepted else own
            self._waiting.append((colour, len(self._stream.push(token))))
        painted, text = "", piece.text
        while text and self._waiting:
            colour, size = self._waiting.popleft()
            if size > len(text):
                self._waiting.appendleft((colour, size - len(text)))
            part, text = text[:size], text[size:]
            painted += typer.style(part, fg=colour) if colour and part else part
        return painted + text
