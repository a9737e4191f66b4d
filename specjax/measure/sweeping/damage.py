"""What can be wrong with a completion, besides its distance from the target's distribution."""

import re

_RUN = 4
_NUMBER = r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?"


def repeats(tokens: list[int]) -> tuple[int, int]:
    """How many runs of four tokens came earlier too, and how many runs there are.

    >>> repeats([1, 2, 1, 2, 1, 2, 1])
    (2, 4)
    """
    runs = [tuple(tokens[i : i + _RUN]) for i in range(len(tokens) - _RUN + 1)]
    return len(runs) - len(set(runs)), len(runs)


def is_right(text: str, answer: str) -> bool:
    """A number must be the text's last, and other answers must be in it as whole words.

    >>> is_right("3 x 400 = $1,200.", "1200"), is_right("12, or 13", "12")
    (True, False)
    >>> is_right("It is paris.", "Paris"), is_right("I know.", "no")
    (True, False)
    """
    if not re.fullmatch(_NUMBER, number := answer.lstrip("$")):
        return bool(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", text, re.IGNORECASE))
    numbers = [float(n.replace(",", "")) for n in [number, *re.findall(_NUMBER, text)]]
    return len(numbers) > 1 and numbers[-1] == numbers[0]
