"""Reverse-mode differentiation, as a transformation of typed graphs into graphs of standard operators."""

from ferrule_ep_training.gradients import conv, elementwise, index, linear, norm, recurrent, reduce, shape  # noqa: F401
from ferrule_ep_training.gradients.reverse import differentiate
from ferrule_ep_training.gradients.rules import equivalent, gradient
from ferrule_ep_training.gradients.split import Split, second_half

__all__ = ["Split", "differentiate", "equivalent", "gradient", "second_half"]
