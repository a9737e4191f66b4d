"""Finds stop strings in a text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found = False

    def push(self, text: str, may_stop: bool = True) -> str:
        """Takes the next piece, and returns the text that can no longer be part of a stop string.

        A stop string that ends in this piece is ignored unless `may_stop` is true.
        """
        old, text = len(self._held), self._held + text
        starts = [text.find(stop, max(0, old - len(stop) + 1)) for stop in self._stops]
        if may_stop and (hits := [start for start in starts if start >= 0]):
            self._held, self.found = "", True
            return text[: min(hits)]
        safe = next((i for i in range(len(text)) if self._starts_a_stop(text[i:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Returns the text that was held back, once no more will come."""
        held, self._held = self._held, ""
        return held

    def _starts_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) and stop != text for stop in self._stops)
