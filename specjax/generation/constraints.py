"""From the options `json_schema`, `regex` and `constraint` to a constraint."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from specjax.constraints import Constraint
from specjax.constraints.batch import check_constraint
from specjax.constraints.grammar import Grammar
from specjax.errors import OptionError
from specjax.generation.reasoning import held_back
from specjax.generation.settings import Described, end_tokens, row_options
from specjax.grammar import check_pattern, compile_pattern, phases, regex_pattern, schema_pattern
from specjax.models import Model, as_target
from specjax.sampling import Options

OPTIONS = "json_schema", "regex", "constraint"


def constraint(
    target: Model,
    *,
    json_schema: Mapping[str, Any] | type | None = None,
    regex: str | None = None,
    stop_tokens: Sequence[int] | None = None,
    after_reasoning: bool = False,
) -> Constraint:
    """Compiles a JSON Schema or a regex into a constraint on the target's tokens.

    It forbids each token after which the text could no longer match. It allows an end token only
    where the text does match, and that token ends the row. docs/structured.md lists the keywords
    and syntax that can be enforced.

    Args:
        target: A model with a tokenizer.
        json_schema: A dict or a Pydantic model, against which the text will be valid.
        regex: Or a Python regex that the whole text will match.
        stop_tokens: The end tokens, in place of the model's own.
        after_reasoning: The prompts end inside the model's reasoning, so leave the text free until
            that closes. `generate` sees this from its prompt, but `init` must be told.

    Returns:
        A pytree for `init`'s `constraint`. Most have the same shapes, so a jitted function that
        takes one as an argument is not compiled again for another.

    Raises:
        OptionError: If not exactly one of the two is given, or it is invalid, too large or cannot
            be enforced, or the model has no tokenizer or end token.

    Examples:
        >>> import specjax
        >>> target = specjax.load("HuggingFaceTB/SmolLM2-360M-Instruct")
        >>> answer = specjax.constraint(target, regex="Yes|No")
        >>> specjax.generate(target, "Is ice cold?", constraint=answer).text in ("Yes", "No")
        True
    """
    model, row = as_target(target), {"json_schema": json_schema, "regex": regex}
    options = row_options({"stop_tokens": stop_tokens}, model)
    if (made := row_constraint(row, model, options)) is None:
        raise OptionError("specjax.constraint needs a json_schema or a regex.")
    if after_reasoning:
        if not (model.tokenizer and model.tokenizer.reasoning):
            raise OptionError("after_reasoning needs a model with reasoning markers, as <think>.")
        made = held_back(made, model, options, phases.REASONING)
    return jax.tree.map(jnp.asarray, made.padded_like(made))


def row_constraint(
    row: Mapping[str, Any], target: Described, options: Options
) -> Constraint | None:
    """The constraint that one prompt's options ask for. A grammar's table stays on the host."""
    make = constraint_maker(row, target, options)
    return None if make is None else make()


def constraint_maker(
    row: Mapping[str, Any], target: Described, options: Options, for_later: bool = False
) -> Callable[[], Constraint] | None:
    """Checks the options, and gives the function that compiles their constraint.

    If that is `for_later`, the grammar is checked now as far as it can be without compiling.
    """
    given = [name for name in OPTIONS if row.get(name) is not None]
    if not given:
        return None
    ends, compiled = end_tokens(options), given != ["constraint"]
    own = None if compiled else check_constraint(row["constraint"], target.vocab_size)
    faults: dict[str, object] = {
        "cannot both be given": len(given) > 1,
        "needs a model with a tokenizer.json": compiled and target.tokenizer is None,
        "needs an end token, so give stop_tokens": compiled and not ends,
    }
    if own is None or type(own).is_end is not Constraint.is_end:
        known = own is None or all(own.is_end(jnp.int32(token)) for token in ends)
        others = row.get("stop_tokens") is not None and not known
        clashes = {n: row.get(n) for n in ("stop", "min_new_tokens")} | {"stop_tokens": others}
        faults |= {f"decides where the text ends, so leave out {n}": x for n, x in clashes.items()}
    for fault, found in faults.items():
        if found:
            raise OptionError(f"{' and '.join(given[:2])} {fault}.")
    if own is not None:
        return lambda: own
    pattern = (regex_pattern if given == ["regex"] else schema_pattern)(row[given[0]])
    if for_later:
        check_pattern(pattern)

    def compile_grammar() -> Constraint:
        assert target.tokenizer is not None
        automaton = compile_pattern(pattern, target.tokenizer, target.vocab_size, ends)
        return Grammar.of(automaton, ends[0])

    return compile_grammar
