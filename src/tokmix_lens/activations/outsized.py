"""The few rows that are many times as long as the others.

Models park attention on some tokens, such as a text's first full stop, and give those a huge norm. Under one
row in a hundred can then hold most of the variance, and would decide any scale, covariance or mean error.
"""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

TIMES_THE_MEDIAN = 4
"""A row that is more than this many times as long as the median row is outsized."""


def usual_norm(rows: Float[Tensor, "n d_model"]) -> Float[Tensor, ""]:
    """The median length of these rows."""
    return rows.norm(dim=1).median()


def is_outsized(norms: Float[Tensor, "n"], usual: Float[Tensor, ""] | None = None) -> Bool[Tensor, "n"]:
    """Which of these lengths are outsized, beside the `usual` one or else their own median."""
    usual = norms.median() if usual is None else usual
    return (norms > TIMES_THE_MEDIAN * usual) & (usual > 0)


def without_outsized(rows: Float[Tensor, "n d_model"]) -> Float[Tensor, "m d_model"]:
    """The other rows."""
    outsized = is_outsized(rows.norm(dim=1))
    return rows[~outsized] if outsized.any() else rows


def fit_to_learn_from(rows: Float[Tensor, "n d_model"], classes: Int[Tensor, "n"]) -> Bool[Tensor, "n"]:
    """The rows that are not outsized; or all, if most of a class is, since length then tells of the class."""
    kept = ~is_outsized(rows.norm(dim=1))
    return kept | (2 * classes.bincount(kept.float()) < classes.bincount()).any()


def shortened(rows: Float[Tensor, "n d_model"], usual: Float[Tensor, ""]) -> Float[Tensor, "n d_model"]:
    """The rows with each outsized one cut to the usual length, so that it counts like any other."""
    norms = rows.norm(dim=1)
    return rows * torch.where(is_outsized(norms, usual), usual / norms, 1)[:, None]
