"""How much of the target's data a run gets."""

import math

from specjax.distill.budget import Budget
from specjax.distill.data.corpus import Corpus
from specjax.distill.display import Display
from specjax.distill.folder import Folder

_LATEST_SHARE = 0.75  # of the minutes: what is left is for training


def write_data(
    folder: Folder, corpus: Corpus, budget: Budget, closing: float, display: Display
) -> int:
    """Returns how many shards the run has. A cached one counts for the time it once took."""
    settings = corpus.settings
    if settings.data == "draft" and not (settings.layers or settings.vocab):
        return 0
    wanted, unit = budget.data_wanted(settings, closing), "tokens" if budget.steps else "seconds"
    display.say(
        f"The target's scores will take about {_size(corpus, wanted, unit) / 1e6:.0f} MB in "
        f"{corpus.folder} (the limit is {corpus.limit / 1e9:g} GB)."
    )
    deadline = _LATEST_SHARE * 60 * (budget.minutes or math.inf) - closing
    count, have = 0, 0.0

    def wants_another() -> bool:
        in_time = folder.seconds < deadline or corpus.has(count)
        return in_time and count < corpus.most_shards and have * (1 + 0.5 / count) < wanted

    with display.bar("Writing data") as show:
        while not count or folder.hosts.first(wants_another):
            count, have = count + 1, have + getattr(corpus.shard(count), unit)
            show(have / max(have, wanted), f"shard {count}")
            folder.save()
    return count


def _size(corpus: Corpus, wanted: float, unit: str) -> float:
    """Bytes, judged by a shard. Given text is only scored, so it comes at another rate."""
    held_out, text = corpus.held_out(), corpus.settings.data == "text"
    sample = corpus.shard(0) if text else held_out
    each = corpus.size(sample) * corpus.settings.shard_size / len(sample.samples)
    needed = max(each, corpus.size(sample) * wanted / getattr(sample, unit))
    return min(corpus.limit, corpus.size(held_out) + min(needed, each * corpus.most_shards))
