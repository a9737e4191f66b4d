"""Gemma 4's assistant: a few layers that have only queries, and read their target's keys.

From a token and the target's last state it makes logits, and a state for its own next step. Every
step of a round asks from one position, that of the round's first token.
"""

from dataclasses import dataclass

from specjax.models.config import Config, HeadConfig


@dataclass(frozen=True, kw_only=True)
class AssistantConfig(HeadConfig):
    title = "a Gemma 4 assistant"

    clusters: int
    """If not 0, the tokens lie in so many clusters, and it drafts from the likeliest few."""
    chosen_clusters: int

    @property
    def borrows_embedding(self) -> bool:
        """It reads the target's, but at the target's width, and its own is its output head."""
        return False

    def weight_shape(self, module: str) -> tuple[int, ...]:
        return {
            "pre_projection": (self.width, 2 * self.target_width),
            "post_projection": (self.target_width, self.width),
            "centroids": (self.clusters, self.width),
            "token_ordering": (self.vocab_size,),
        }.get(module) or super().weight_shape(module)

    def features_in(self, target: Config) -> tuple[int, ...]:
        """The inputs of the layers that lend it keys, and then the last layer's output."""
        return *self.lenders(target).values(), target.layers

    def lenders(self, target: Config) -> dict[bool, int]:
        """By whether it has a window, the target's last layer that makes keys."""
        return {target.window(i) is not None: i for i in target.layers_with_keys}
