"""The host's side of decoding: from prompts to completions."""

from specjax.generation.api import generate, generate_batch, stream
from specjax.generation.cache import PromptCache
from specjax.generation.completion import Completion, Piece, Stats
from specjax.generation.settings import PerPrompt
