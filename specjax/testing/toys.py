"""A model to try things on, which needs no download."""

from specjax.models import Model
from specjax.testing.table import random_table


def toy_model(seed: int, vocab_size: int = 4, context_length: int = 128) -> Model:
    """Makes a `Model` that looks its logits up in a random table, by the last two tokens.

    It has no tokenizer, so its prompts are lists of ids. Any such model can draft for another.

    Args:
        seed: Chooses the table.
        vocab_size: The number of tokens. The table has the cube of that many entries.
        context_length: The most tokens that a row can hold.

    Returns:
        The model.

    Examples:
        >>> import specjax
        >>> specjax.testing.toy_model(0, vocab_size=6).vocab_size
        6
    """
    return random_table(seed, vocab_size, context_length)
