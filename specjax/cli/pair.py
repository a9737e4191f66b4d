"""A command's target and draft: checked first, and only then downloaded and read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specjax.cli import flags
from specjax.cli.output import note
from specjax.draft.choice import LOOKUP, Choice
from specjax.draft.pairing import check_pair
from specjax.errors import ModelError, OptionError
from specjax.generation.capacity import longest
from specjax.generation.request import Request, prepare
from specjax.generation.settings import is_lossy
from specjax.hosts import Hosts
from specjax.models import Pretrained
from specjax.models.checkpoint import Checkpoint
from specjax.models.loading import Storage, read_model, require_room
from specjax.text.chat import Messages, as_chat


@dataclass(frozen=True)
class Pair:
    target: tuple[Checkpoint, Storage]
    draft: tuple[Checkpoint, Storage] | None
    lookup: bool

    @classmethod
    def open(cls, given: flags.Models) -> "Pair":
        def storage(flag: str, value: str, replicate: bool = False) -> Storage:
            if value not in ("int8", "none"):
                raise OptionError(f"{flag} must be int8 or none, not {value!r}.")
            held = given.dtype, None if value == "none" else value, given.backend
            return Storage.choose(*held, given.mesh, replicate, given.attention)

        if given.shard_draft and not (given.mesh and given.draft):
            raise OptionError("--shard-draft needs --mesh and --draft.")
        heavy, quantize = storage("--quantize", given.quantize), given.draft_quantize
        if quantize == "auto":
            quantize = "none" if heavy.backend == "jax" else "int8"
        light = storage("--draft-quantize", quantize, replicate=not given.shard_draft)
        checkpoint = Checkpoint.open(given.target, given.revision)
        checkpoint.description.require_model()
        if checkpoint.description.tokenizer is None:
            raise ModelError(f"{given.target} has no tokenizer.json, so it cannot read text.")
        if given.draft in (None, LOOKUP):
            return cls((checkpoint, heavy), None, given.draft == LOOKUP)
        name = str(given.draft).removesuffix(f"+{LOOKUP}").removeprefix(f"{LOOKUP}+")
        small = Checkpoint.open(name)
        if given.shard_draft and small.description.is_head:
            raise OptionError(f"{name} is a head, which each device holds whole: no --shard-draft.")
        check_pair(checkpoint.description, small.description)
        return cls((checkpoint, heavy), (small, light), name != given.draft)

    @property
    def hosts(self) -> Hosts:
        return self.target[1].placement.hosts

    @property
    def chats(self) -> bool:
        return bool(getattr(self.target[0].description.tokenizer, "chat_template", None))

    def wrap(self, prompt: str | Messages, raw: bool) -> str | Messages:
        """Text becomes a user's message where the target has a chat template."""
        if isinstance(prompt, str) and self.chats and not raw:
            return as_chat(prompt if prompt.strip() else "")
        return prompt

    def prepare(
        self,
        prompts: Sequence[str | Messages],
        options: Mapping[str, Any],
        sources: Sequence[str] | None = None,
    ) -> list[Request]:
        requests = self.hosts.own(prepare, self.target[0].description, prompts, options, sources)
        if is_lossy(options):
            if self.draft is None and not self.lookup:
                raise OptionError(f"--verifier {options['verifier']} needs a --draft to judge.")
            note(f"The verifier {options['verifier']} is lossy: the output is not the target's.")
        return requests

    def fetched(self, requests: Sequence[Request]) -> "Pair":
        """Downloads both models, if they fit with caches for the longest of the requests."""
        require_room(*filter(None, (self.target, self.draft)), tokens=longest(requests))
        draft = (self.draft[0].fetched(), self.draft[1]) if self.draft else None
        return Pair((self.target[0].fetched(), self.target[1]), draft, self.lookup)

    def load(self) -> tuple[Pretrained, Choice]:
        draft = self.load_draft()  # a fault in it costs less first
        return read_model(*self.target), draft

    def load_draft(self) -> Choice:
        if self.draft is None:
            return LOOKUP if self.lookup else None
        if self.draft[1].quantize:
            note("Loading the draft as int8, which is faster and takes nothing from exactness.")
        draft = read_model(*self.draft)
        return [draft, LOOKUP] if self.lookup else draft

    def describe(self) -> dict[str, Any]:
        """What a stored result says of the models, once they are fetched."""
        draft = _describe(*self.draft) if self.draft else None
        return {"target": _describe(*self.target), "draft": draft, "lookup": self.lookup}


def _describe(checkpoint: Checkpoint, storage: Storage) -> dict[str, Any]:
    dtype = storage.dtype or checkpoint.dtype
    identity = {"name": checkpoint.description.name, "fingerprint": checkpoint.fingerprint()}
    return identity | {"dtype": dtype, "quantize": storage.quantize}
