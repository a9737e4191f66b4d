"""What decoding asks of a model, and the one place where a user's model is adapted to it."""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar, runtime_checkable

from jaxtyping import PyTree

from specjax.errors import ModelError, OptionError
from specjax.machine import default_device
from specjax.models.heads import Head
from specjax.models.model import Logits, Output, Pretrained
from specjax.ops.block import Block, Positions, Tokens
from specjax.placement import Placement
from specjax.pytrees import pytree
from specjax.text.tokenizer import Tokenizer


@runtime_checkable
class Model(Protocol):
    """A pytree that scores tokens against a cache.

    The cache is indexed by position, and each of its arrays leads with the batch axis. A call
    stores each token at its position and lets it see the positions up to its own, so a rejected
    draft is undone by writing over it. A token at `PADDING` is not stored, and its logits are never
    read.

    A model may also have any of these:

    - `tokenizer` and `stop_tokens`, to take text and to end it.
    - `with_hidden(tokens, positions, cache)`, which returns the logits, a list of hidden states and
      the cache, for drafters that read hidden states.
    - `commit_block(cache, kept)`, for a cache that cannot be undone by writing over it, such as a
      recurrent state. It is called after each pass and returns the cache. `kept.tokens` and
      `kept.positions` are those of the pass, with each rejected token at `PADDING`. Such a model
      can be a target but not a draft, and gains nothing from a `PromptCache`.
    - `read_tree(block, cache)` and `move(cache, sources, targets)`, to take trees of drafts.
      docs/extending.md describes them.

    Examples:
        >>> from typing import NamedTuple
        >>> import jax, jax.numpy as jnp, specjax
        >>> class Bigrams(NamedTuple):
        ...     logits: jax.Array
        ...     vocab_size, context_length = 4, 64
        ...     def init_cache(self, batch, capacity):
        ...         return ()
        ...     def __call__(self, tokens, positions, cache):
        ...         return self.logits[tokens], cache
        >>> counter = Bigrams(jnp.roll(jnp.eye(4), 1, axis=1))
        >>> specjax.generate(counter, [0], max_new_tokens=5).tokens
        [1, 2, 3, 0, 1]
    """

    @property
    def vocab_size(self) -> int:
        """The number of logits for each token."""

    @property
    def context_length(self) -> int:
        """The most tokens that a row can hold."""

    def init_cache(self, batch: int, capacity: int) -> PyTree:
        """Makes an empty cache.

        Args:
            batch: The number of rows.
            capacity: The number of positions in each.

        Returns:
            A pytree of arrays that lead with the batch axis.
        """

    def __call__(
        self, tokens: Tokens, positions: Positions, cache: PyTree
    ) -> tuple[Logits, PyTree]:
        """Runs one pass.

        Args:
            tokens: The ids to read.
            positions: Each token's place in its row, or `PADDING`.
            cache: From `init_cache`, or from an earlier pass.

        Returns:
            The logits of the token after each one, and the cache with these tokens stored.
        """


M = TypeVar("M", bound=Model)


@dataclass(frozen=True)
class Wrapper(Generic[M]):
    """A `Model` that is made from another, and has its vocabulary, its context and its cache."""

    model: M

    @property
    def vocab_size(self) -> int:
        return self.model.vocab_size

    @property
    def context_length(self) -> int:
        return self.model.context_length

    def init_cache(self, batch: int, capacity: int) -> PyTree:
        return self.model.init_cache(batch, capacity)


def unwrapped(model: Model) -> Model:
    """The model within any wrappers."""
    return unwrapped(model.model) if isinstance(model, Wrapper) else model


@pytree
class UserModel(Wrapper[Model]):
    """A user's `Model` with all that `Pretrained` offers decoding. Defaults fill what it lacks."""

    accepts_row_views = False

    @property
    def name(self) -> str:
        return getattr(self.model, "name", type(self.model).__name__)

    @property
    def tokenizer(self) -> Tokenizer | None:
        return getattr(self.model, "tokenizer", None)

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        return getattr(self.model, "stop_tokens", ())

    @property
    def backend(self) -> str | None:
        return getattr(self.model, "backend", None)

    @property
    def placement(self) -> Placement:
        platform = getattr(self.model, "platform", None) or default_device().platform
        return Placement(platform, getattr(self.model, "mesh", None))

    @property
    def rewinds(self) -> bool:
        return getattr(self.model, "rewinds", not hasattr(self.model, "commit_block"))

    @property
    def why_no_trees(self) -> str | None:
        missing = [name for name in ("read_tree", "move") if not hasattr(self.model, name)]
        return f"it has no {' and no '.join(missing)}" if missing else None

    def __call__(
        self, tokens: Tokens, positions: Positions, cache: PyTree
    ) -> tuple[Logits, PyTree]:
        return self.model(tokens, positions, cache)

    def read_block(self, block: Block, cache: PyTree, layers: tuple[int, ...] = ()) -> Output:
        if not (block.is_chain or layers or self.why_no_trees):
            logits, cache = self.model.read_tree(block, cache)  # type: ignore[attr-defined]
            return Output(logits, (), cache)
        positions = block.chain_positions(f"The model {self.name}")
        if not layers:
            logits, cache = self.model(block.tokens, positions, cache)
            return Output(logits, (), cache)
        if not hasattr(self.model, "with_hidden"):
            raise ModelError("The drafter reads hidden states, but the target has no with_hidden.")
        logits, hidden, cache = self.model.with_hidden(block.tokens, positions, cache)
        return Output(logits, tuple(hidden[layer] for layer in layers), cache)

    def _decoding_cache(self, batch: int, capacity: int) -> PyTree:
        return self.init_cache(batch, capacity)

    def commit_block(self, cache: PyTree, kept: Block) -> PyTree:
        if kept.indices is not None:
            cache = self.model.move(cache, kept.indices, kept.positions)  # type: ignore[attr-defined]
        return getattr(self.model, "commit_block", lambda cache, kept: cache)(cache, kept)


Target = Pretrained | UserModel


def as_target(model: object) -> Target:
    """Checks a model, and adapts it if it is a user's own."""
    if isinstance(model, Target):
        return model
    if isinstance(model, Head):
        model.description.require_model()
    if not isinstance(model, Model):
        raise OptionError(f"The target must be a model from specjax.load, not {model!r}.")
    return UserModel(model)
