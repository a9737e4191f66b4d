"""Distillation: train a draft to agree with its target."""

from specjax.distill import losses
from specjax.distill.learner import Learner, Update
from specjax.distill.result import Result
from specjax.distill.settings import Settings
from specjax.distill.trainer import train

__all__ = ["Learner", "Result", "Settings", "Update", "losses", "train"]
