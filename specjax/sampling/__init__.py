"""From logits to tokens: the options, the distribution they define, and the noise."""

from specjax.sampling.adjust import History, adjust
from specjax.sampling.distribution import distribution, draw, permitted
from specjax.sampling.keys import Keys, Purpose
from specjax.sampling.options import Options
