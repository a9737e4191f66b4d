"""The names that a checkpoint has for the decoder's tensors."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # the families import the model, which holds a `Naming`
    from specjax.models.families import Family

HEAD = "lm_head.weight"


class Naming(NamedTuple):
    family: "Family"
    stored: dict[str, str]
    """Each tensor's name in the files, by its name without the family's prefix."""

    def in_files(self, part: str) -> str:
        return self.stored.get(part, self.in_transformers(part))

    def in_transformers(self, part: str) -> str:
        return part if part == HEAD else self.family.body + part
