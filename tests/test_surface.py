"""What programs may rely on. The pinned list only grows.

To add what is new: python -m tests.test_surface >> tests/surface.txt
"""

import enum
import inspect
import re
from pathlib import Path

import pytest
import typer

import specjax
from specjax import decode, measure
from specjax.cli import app
from specjax.generation.settings import Settings
from specjax.models import Pretrained

HERE = Path(__file__).parent
RETURNED = decode.Info, decode.Counts, measure.Report, measure.Comparison, measure.Plan
RETURNED += measure.Candidate, measure.Sweep, measure.Audit


def public(module):
    for name in module.__all__:
        value = getattr(module, name)
        yield from public(value) if inspect.ismodule(value) else [(module.__name__, name, value)]


def signature(function):
    def bare(parameter):
        simple = isinstance(parameter.default, int | float | str | tuple | None)
        default = parameter.default if simple or parameter.default is parameter.empty else ...
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature(list(map(bare, inspect.signature(function).parameters.values()))))


def describe(name, value):
    if isinstance(value, enum.EnumType):
        yield from (f"{name}.{member.name} = {member.value}" for member in value)
    elif not inspect.isclass(value):
        yield f"{name}{signature(value)}" if callable(value) else f"{name} = {value}"
    elif issubclass(value, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
    elif getattr(value, "_is_protocol", False):
        yield name
    else:
        yield name + signature(value)
    for member, part in vars(value).items() if inspect.isclass(value) else ():
        if inspect.isfunction(part) and (member == "__call__" or member[0] != "_"):
            yield f"{name}.{member}{signature(part)}"
        elif isinstance(part, property) and member[0] != "_":
            yield f"{name}.{member}"


def surface():
    for module, name, value in public(specjax):
        yield from describe(f"{module}.{name}", value)
    for kind in RETURNED:
        yield from describe(kind.__name__, kind)
    for name in "named_weights", "with_weights", "save":
        yield f"model.{name}{signature(getattr(Pretrained, name))}"
    yield f"specjax.draft.Lookup.shared{signature(specjax.draft.Lookup.shared)}"
    yield from (f"option {name}" for name in Settings.__annotations__)
    for name, command in typer.main.get_command(app).commands.items():
        for flag in command.params:
            names = "/".join([*flag.opts, *flag.secondary_opts])
            yield f"specjax {name} {names}" + (
                " (required)" if flag.required else f" = {flag.default}"
            )


def pinned():
    return (HERE / "surface.txt").read_text().splitlines()


def extends(line, old):
    """Whether a signature is an old one followed by parameters that have defaults."""
    if (rest := re.search(r", \*\*\w+\)$", old)) and line.endswith(rest[0]):
        line, old = (text.removesuffix(rest[0]) + ")" for text in (line, old))
    added = line.removeprefix(old.removesuffix(")"))
    return old.endswith(")") and re.fullmatch(r"(, \*|, \w+=[^,]+)+\)", added) is not None


def test_all_that_was_pinned_is_still_there():
    now = list(surface())
    gone = [old for old in pinned() if old not in now]
    assert [old for old in gone if not any(extends(line, old) for line in now)] == []


def test_all_that_is_there_is_pinned():
    assert set(surface()) - set(pinned()) == set()


@pytest.mark.parametrize("line", ["f(a, b)", "f(a, *, b)", "f(a=1)", "f(ab)", "f()", "g(a, b=1)"])
def test_a_change_that_breaks_a_caller_is_no_extension(line):
    assert extends("f(a, *, b=1)", "f(a)")
    assert not extends(line, "f(a)")
    assert extends("f(a, b=1, **rest)", "f(a, **rest)")
    assert not extends(line, "f(a, **rest)")


def test_the_reference_has_every_name():
    words = set(re.findall(r"`(\w+)", (HERE.parent / "docs/api.md").read_text()))
    listed = {name for module, name, _ in public(specjax) if not module.endswith("losses")}
    assert listed - words == set()


if __name__ == "__main__":
    print(*(line for line in surface() if line not in pinned()), sep="\n")
