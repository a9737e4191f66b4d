"""A command's target and draft: checked first, and only then downloaded and read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from specjax import verify
from specjax.cli.output import note
from specjax.draft import check_pair
from specjax.errors import ModelError, OptionError
from specjax.generation.request import encode
from specjax.generation.settings import row_key, row_options
from specjax.models import Pretrained
from specjax.models.checkpoint import Checkpoint
from specjax.models.loading import Storage, read_model, require_room
from specjax.text.chat import Messages


@dataclass(frozen=True)
class Pair:
    target: tuple[Checkpoint, Storage]
    draft: tuple[Checkpoint, Storage] | None

    @classmethod
    def open(
        cls,
        target: str,
        draft: str | None,
        *,
        revision: str | None,
        dtype: str | None,
        quantize: str,
        draft_quantize: str,
        backend: str | None,
    ) -> "Pair":
        storage = Storage.choose(dtype, _quantization("--quantize", quantize), backend)
        if draft_quantize == "auto":
            draft_quantize = "none" if storage.backend == "jax" else "int8"
        light = Storage.choose(dtype, _quantization("--draft-quantize", draft_quantize), backend)
        checkpoint = Checkpoint.open(target, revision)
        if checkpoint.description.tokenizer is None:
            raise ModelError(f"{target} has no tokenizer.json, so it cannot read text. Add one.")
        if draft is None:
            return cls((checkpoint, storage), None)
        small = Checkpoint.open(draft)
        check_pair(checkpoint.description, small.description)
        return cls((checkpoint, storage), (small, light))

    def check(self, options: Mapping[str, Any]) -> None:
        row_options(options, 0, self.target[0].description)
        row_key(options, 0)
        verify.verifier(options["verifier"])

    def encode(self, prompt: str | Messages, raw: bool) -> list[int]:
        """Text becomes a user's message where the target has a chat template."""
        target = self.target[0].description
        if isinstance(prompt, str) and not raw and getattr(target.tokenizer, "chat_template", None):
            prompt = [{"role": "user", "content": prompt if prompt.strip() else ""}]
        return encode(target, prompt).tolist()

    def load(self, tokens: int) -> tuple[Pretrained, Pretrained | None]:
        """Reads both models, if they fit with caches for so many tokens."""
        require_room(*filter(None, (self.target, self.draft)), tokens=tokens)
        if self.draft and self.draft[1].quantize:
            note("Loading the draft as int8, which is faster. Decoding stays exact.")
        draft = read_model(*self.draft) if self.draft else None  # a fault in it costs less first
        return read_model(*self.target), draft


def describe(model: Pretrained | None) -> dict[str, Any] | None:
    if model is None:
        return None
    return {"name": model.name, "dtype": model.dtype, "quantize": model.quantize}


def _quantization(flag: str, value: str) -> str | None:
    if value not in ("int8", "none"):
        raise OptionError(f"{flag} must be int8 or none, not {value!r}.")
    return None if value == "none" else value
