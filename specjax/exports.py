"""The public names that need JAX. `specjax` imports all of them when one is first used."""

from specjax import draft, policies, theory, verify
from specjax.constraints import Constraint
from specjax.decode import State, Status, init, step
from specjax.generation.api import generate, generate_batch, stream
from specjax.generation.cache import PromptCache
from specjax.generation.completion import Completion, Piece, Stats
from specjax.generation.constraints import constraint
from specjax.generation.engine import Engine
from specjax.generation.policies import auto
from specjax.generation.scoring import Score, score
from specjax.generation.settings import PerPrompt
from specjax.generation.submission import Submission
from specjax.measure import audit, bench, plan, sweep
from specjax.models import Model, load
from specjax.ops import PADDING
from specjax.sampling import Options
