"""A command's target and draft: checked first, and only then downloaded and read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from specjax.cli import flags
from specjax.cli.output import note
from specjax.draft.choice import LOOKUP, Choice
from specjax.draft.pairing import check_pair
from specjax.errors import ModelError, OptionError, PromptError
from specjax.generation.capacity import longest
from specjax.generation.request import Prompt, Request, prepare
from specjax.generation.settings import is_lossy
from specjax.models import Pretrained
from specjax.models.checkpoint import Checkpoint
from specjax.models.loading import Storage, read_model, require_room
from specjax.models.shipped import MTP, open_mtp
from specjax.ops.formats import FORMATS
from specjax.text.chat import Conversation, Messages, as_chat
from specjax.text.prompts import Example


class Source(NamedTuple):
    """A checkpoint, and how its weights will be held."""

    checkpoint: Checkpoint
    storage: Storage

    def describe(self) -> dict[str, str | None]:
        checkpoint, storage = self
        identity = {"name": checkpoint.description.name, "fingerprint": checkpoint.fingerprint()}
        return identity | {"dtype": storage.dtype or checkpoint.dtype, "quantize": storage.quantize}


@dataclass(frozen=True)
class Pair:
    """The models that the flags name. Call `open`, then `prepared`, and then `load`."""

    target: Source
    draft: Source | None
    lookup: bool
    requests: Sequence[Request] = ()
    """The prompts that `prepared` checked."""

    @classmethod
    def open(cls, given: flags.Models) -> "Pair":
        """Checks the flags, and the models' configurations and tokenizers."""

        def storage(flag: str, value: str, replicate: bool = False) -> Storage:
            if value not in (*FORMATS, "none"):
                raise OptionError(f"{flag} must be {', '.join(FORMATS)} or none, not {value!r}.")
            held = given.dtype, None if value == "none" else value, given.backend
            return Storage.choose(*held, given.mesh, replicate, given.attention)

        if given.shard_draft and not (given.mesh and given.draft):
            raise OptionError("--shard-draft needs --mesh and --draft.")
        for_target, quantize = storage("--quantize", given.quantize), given.draft_quantize
        if quantize == "auto":
            quantize = "none" if for_target.backend == "jax" else "int8"
        for_draft = storage("--draft-quantize", quantize, replicate=not given.shard_draft)
        target = Checkpoint.open(given.target, given.revision)
        target.description.require_model()
        if target.description.tokenizer is None:
            raise ModelError(f"{given.target} has no tokenizer.json, so it cannot read text.")
        if given.draft in (None, LOOKUP):
            return cls(Source(target, for_target), None, given.draft == LOOKUP)
        name = str(given.draft).removesuffix(f"+{LOOKUP}").removeprefix(f"{LOOKUP}+")
        draft = open_mtp(target) if name == MTP else Checkpoint.open(name)
        if given.shard_draft and draft.description.is_head:
            raise OptionError(f"{name} is a head, which each device holds whole: no --shard-draft.")
        check_pair(target.description, draft.description)
        return cls(Source(target, for_target), Source(draft, for_draft), name != given.draft)

    @property
    def has_chat_template(self) -> bool:
        tokenizer = self.target.checkpoint.description.tokenizer
        return bool(tokenizer and tokenizer.chat_template)

    @property
    def writes_date(self) -> bool:
        """Whether the chat template can, so that an audit must know when a prompt was rendered."""
        tokenizer = self.target.checkpoint.description.tokenizer
        return bool(tokenizer and "strftime_now" in (tokenizer.chat_template or ""))

    def wrap(self, prompt: str | Messages, raw: bool) -> str | Messages:
        """Makes text a user's message, if the target has a chat template and it is not `raw`."""
        if isinstance(prompt, str) and self.has_chat_template and not raw:
            return as_chat(prompt if prompt.strip() else "")
        return prompt

    def prompt_of(self, example: Example, raw: bool, options: Mapping[str, Any]) -> str | Messages:
        """An entry's prompt, with its own arguments for the template."""
        prompt = self.wrap(example.prompt, raw)
        if isinstance(prompt, str):
            if example.template_args:
                names = " and ".join(example.template_args)
                raise PromptError(f"{example.source}: raw text cannot have {names}.")
            return prompt
        opening = [example.reply] if options.get("continue_final_message") and example.reply else []
        return Conversation([*prompt, *opening], example.template_args)

    def prepared(
        self, prompts: Sequence[Prompt], options: Mapping[str, Any], read: Sequence[Example] = ()
    ) -> "Pair":
        """Checks the prompts and options, then downloads the models if they fit with their caches.

        `read` has the examples that the prompts came from, so that an error can name a line.
        """
        description, hosts = self.target.checkpoint.description, self.target.storage.placement.hosts
        requests = hosts.own(prepare, description, prompts, options, [e.source for e in read])
        if is_lossy(options):
            if self.draft is None and not self.lookup:
                raise OptionError(f"--verifier {options['verifier']} needs a --draft to judge.")
            note(f"The verifier {options['verifier']} is lossy: the output is not the target's.")
        require_room(*filter(None, (self.target, self.draft)), tokens=longest(requests))
        draft = self.draft and Source(self.draft.checkpoint.fetched(), self.draft.storage)
        target = Source(self.target.checkpoint.fetched(), self.target.storage)
        return Pair(target, draft, self.lookup, requests)

    def load(self) -> tuple[Pretrained, Choice]:
        """Reads the weights. The smaller model goes first, so that a fault in it shows soon."""
        draft = self.load_draft()
        return read_model(*self.target), draft

    def load_draft(self) -> Choice:
        if self.draft is None:
            return LOOKUP if self.lookup else None
        if name := self.draft.storage.quantize:
            note(f"Loading the draft as {name}, which is faster and takes nothing from exactness.")
        draft = read_model(*self.draft)
        return [draft, LOOKUP] if self.lookup else draft

    def describe(self) -> dict[str, Any]:
        """What a stored result says of the models, once they are downloaded."""
        draft = self.draft and self.draft.describe()
        return {"target": self.target.describe(), "draft": draft, "lookup": self.lookup}
