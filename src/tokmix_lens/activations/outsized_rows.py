"""The few rows that are many times as long as the others.

Models park attention on some tokens, such as a text's first full stop, and give those a huge norm. Under one
row in a hundred can then hold most of the variance, and would decide any scale, covariance or mean error.
"""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tokmix_lens.core.origin import Origin

TIMES_THE_MEDIAN = 4
"""A row that is more than this many times as long as the median row is outsized."""


def usual_norm(norms: Float[Tensor, "n"], origin: Origin | None = None) -> Float[Tensor, ""]:
    """The median of these lengths. If that is itself outsized for the site, the median of those that are not.

    The last tokens of lone sentences, for one, can be outsized more often than not.
    """
    median, typical = norms.median(), origin and origin.typical_norm
    if typical and median > TIMES_THE_MEDIAN * typical:
        ordinary = norms[norms <= TIMES_THE_MEDIAN * typical]
        return ordinary.median() if len(ordinary) >= max(2, len(norms) // 20) else median
    return median


def is_outsized(norms: Float[Tensor, "n"], usual: Float[Tensor, ""]) -> Bool[Tensor, "n"]:
    """Which of these lengths are outsized beside the `usual` one."""
    return (norms > TIMES_THE_MEDIAN * usual) & (usual > 0)


def without_outsized(rows: Float[Tensor, "n d_model"], origin: Origin | None) -> Float[Tensor, "m d_model"]:
    """The other rows."""
    norms = rows.norm(dim=1)
    outsized = is_outsized(norms, usual_norm(norms, origin))
    return rows[~outsized] if outsized.any() else rows


def fit_to_learn_from(rows: Float[Tensor, "n d_model"], classes: Int[Tensor, "n"]) -> Bool[Tensor, "n"]:
    """The rows that are not outsized; or all, if most of a class is, since length then tells of the class."""
    norms = rows.norm(dim=1)
    kept = ~is_outsized(norms, usual_norm(norms))
    return kept | (2 * classes.bincount(kept.float()) < classes.bincount()).any()


def shortened(rows: Float[Tensor, "n d_model"], usual: Float[Tensor, ""]) -> Float[Tensor, "n d_model"]:
    """The rows with each outsized one cut to the usual length, so that it counts like any other."""
    norms = rows.norm(dim=1)
    return rows * torch.where(is_outsized(norms, usual), usual / norms, 1)[:, None]
