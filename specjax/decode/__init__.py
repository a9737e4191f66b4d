"""The round of speculative decoding, as pure functions of pytrees."""

from specjax.decode.prefill import init
from specjax.decode.round import step
from specjax.decode.state import Counts, Info, State, Status
