from dataclasses import dataclass, field

import jax

from specjax import verify


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OneOf:
    """Acts as one of several verifiers. The choice is traced, so that they share one program."""

    choices: tuple
    index: int
    exact: bool = field(metadata={"static": True})

    def draw(self, keys, slot, probs):
        return jax.lax.switch(self.index, [v.draw for v in self.choices], keys, slot, probs)

    def __call__(self, keys, evidence):
        return jax.lax.switch(self.index, [v.__call__ for v in self.choices], keys, evidence)


def sharing_a_program(names, exact):
    """A `OneOf` for each of the named verifiers."""
    choices = tuple(map(verify.verifier, names))
    return {name: OneOf(choices, index, exact) for index, name in enumerate(names)}
