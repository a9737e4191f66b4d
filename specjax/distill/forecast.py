"""Estimates the least time that a run needs, from a few timed passes of its target.

The other stages are scaled from those passes by their tokens and weights. The estimate is rough,
but it follows the models, the settings and the machine's present load.
"""

import math
from typing import NamedTuple

import numpy as np

from specjax.distill import surgery
from specjax.distill.data.corpus import HELD_OUT, Corpus
from specjax.distill.measuring import LEAST_DRAFTS
from specjax.distill.models import count_weights
from specjax.distill.prediction import TIMED_PASSES
from specjax.distill.students import Student
from specjax.generation import generate_batch
from specjax.generation.completion import total

_TIMED_PROMPT, _TIMED_ROUNDS = 128, 4
"""The long prompt that is timed, and the tokens written after it. Few, so a refusal is quick."""
_OWN_PROMPT = 48
"""About the tokens of a prompt that the target writes, and the rounds that it takes to."""
_LONG_RESPONSE = 256
"""Responses are taken to end by then, however many tokens they are allowed."""
_STEP_PASSES = 5
"""A step has up to three passes' arithmetic, and less of it is in the decoder's kernels."""
_DISK_RATE = 2e8
"""Bytes a second at which weights are gathered and saved."""


class Forecast(NamedTuple):
    """The seconds of each stage, if it does as little as it can."""

    writing: float
    """The held-out responses and one shard, unless they are cached."""
    measuring: float
    """Each of the two measurements."""
    cutting: float
    training: float
    """One step, two evaluations and a checkpoint."""
    predicting: float
    """Reading the export, and timing its steps against the target's."""

    @property
    def total(self) -> float:
        return self.writing + 2 * self.measuring + self.cutting + self.training + self.predicting


class Speed(NamedTuple):
    """The target's times, in seconds."""

    compiling: float
    token: float
    """To read one token of a prompt."""
    round: float
    """To write one token in each row of a batch."""


def forecast(corpus: Corpus, student: Student) -> Forecast:
    """Every host gets the first one's figures."""
    return corpus.store.agreed(_Stages(corpus, student, time_target(corpus)).forecast())


def time_target(corpus: Corpus) -> Speed:
    """Times the program that writes the data, so that it need not be compiled again."""
    settings, rows = corpus.settings, corpus.settings.writing_batch_size
    length = min(_TIMED_PROMPT, settings.sequence_length - _TIMED_ROUNDS)
    prompts = [np.zeros(1 if row else length, np.int32) for row in range(rows)]
    written = generate_batch(
        corpus.target,
        prompts,
        batch_size=rows,
        temperature=settings.temperature,
        top_logprobs=settings.top,
        max_new_tokens=_TIMED_ROUNDS,
        min_new_tokens=_TIMED_ROUNDS,
        seed=0,
        **corpus.recording,
    )
    stats = total(out.stats for out in written)
    first = written[0].stats  # its first token waited for all the prompts to be read
    token = first.time_to_first_token / stats.prompt_tokens
    return Speed(first.compile_seconds, token, stats.decode_seconds / stats.rounds)


class _Stages:
    def __init__(self, corpus: Corpus, student: Student, speed: Speed) -> None:
        self.corpus, self.student, self.speed = corpus, student, speed
        self.settings = settings = corpus.settings
        given, draft = corpus.given, student.draft.description
        self.held_out = len(given.held_out) if given else settings.held_out
        own = min(_OWN_PROMPT, settings.sequence_length / 2)
        self.prompt = float(np.mean([len(p) for p in given.held_out])) if given else own
        room = settings.sequence_length - self.prompt
        self.response = min(settings.max_new_tokens, _LONG_RESPONSE, room)
        self.weights = count_weights(draft, settings.layers)
        whole = count_weights(corpus.target.description, None)
        self.given_cost, self.cost = count_weights(draft, None) / whole, self.weights / whole

    def forecast(self) -> Forecast:
        stages = self._writing, self._measuring, self._cutting, self._training, self._predicting
        return Forecast(*(stage() for stage in stages))

    def _writing(self) -> float:
        corpus, settings, seconds = self.corpus, self.settings, 0.0
        if not corpus.path(HELD_OUT).exists():
            seconds += self._responses(self.held_out)
        size = settings.shard_size
        if corpus.given and corpus.most_shards < math.inf:
            size = min(size, len(corpus.given.training))
        if settings.data == "draft":
            seconds += self.cost * self._responses(size) + self._scoring(settings.rows)
        if not corpus.path(0).exists() and (
            settings.data != "draft" or settings.layers or settings.vocab
        ):
            seconds += self._scoring(size) if settings.data == "text" else self._responses(size)
        return seconds

    def _responses(self, count: int) -> float:
        """A small batch's round costs at least half as much, since it reads all the weights."""
        speed, batches = self.speed, count / self.settings.writing_batch_size
        batches = math.ceil(batches) if batches > 1 else (1 + batches) / 2
        rounds = self.response + (0 if self.corpus.given else self.prompt)
        is_read_again = self.student.target_layers and not self.corpus.recording
        states = self._scoring(count) if is_read_again else 0
        return count * self.prompt * speed.token + batches * rounds * speed.round + states

    def _scoring(self, count: int) -> float:
        return self.speed.compiling + count * (self.prompt + self.response) * self.speed.token

    def _measuring(self) -> float:
        """A model reads the responses once. A head decodes, with some three tokens in a round."""
        if not self.student.by_slot:
            tokens = self.held_out * (self.prompt + self.response)
            return self.speed.compiling + tokens * self.given_cost * self.speed.token
        speed, rows = self.speed, min(self.held_out, self.settings.writing_batch_size)
        reading = rows * self.prompt * speed.token * (1 + self.given_cost)
        each = max(speed.round, 3 * rows * speed.token) + 2 * self.given_cost * speed.round
        return 2 * speed.compiling + reading + min(LEAST_DRAFTS / rows, self.response) * each

    def _cutting(self) -> float:
        if not (count := self.settings.layers):
            return 0.0
        programs, tokens = surgery.work_of_choosing(self.student.draft.config.layers, count)
        return programs * self.speed.compiling + tokens * self.given_cost * self.speed.token

    def _predicting(self) -> float:
        """The target is timed at two widths. One row takes about a third of a batch's time."""
        timing = 2 * self.speed.compiling + TIMED_PASSES * (2 + self.cost) * self.speed.round
        return 2 * self.weights / _DISK_RATE + timing / 3

    def _training(self) -> float:
        """A checkpoint has 12 bytes for each weight, and each of two exports has 2."""
        settings, speed = self.settings, self.speed
        slots = settings.unroll if self.student.by_slot else 1
        evaluated = self.held_out * (self.prompt + self.response)
        tokens = slots * (2 * evaluated + _STEP_PASSES * settings.rows * settings.sequence_length)
        passes = tokens * self.cost * speed.token
        return 3 * speed.compiling + passes + (12 + 2 * 2) * self.weights / _DISK_RATE
