"""Results go to standard output, and everything else to standard error."""

import sys
from typing import Any

from specjax.files import to_json


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_json(document: dict[str, Any]) -> None:
    print(to_json(document, indent=2))


def share(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def verdict(identical: bool | None) -> str:
    return {True: "yes", False: "NO", None: "-"}[identical]
