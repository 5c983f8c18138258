"""L2 logistic regression in the span of the rows, so that its cost does not grow with their width.

The weights are `coefficients @ rows`, and all that is needed of the rows is their matrix of dot products.
The objective is scikit-learn's: `C` times the summed loss, plus half the weights' squared length.
"""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from sklearn.model_selection import StratifiedKFold
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import softplus

from tokmix_lens.core.kernels import product

Kernel = Float[Tensor, "*problems n n"]
_STRENGTHS = np.logspace(-4, 4, 10).tolist()
_ENTRIES_AT_ONCE = 2**15


class Fit(NamedTuple):
    """A solution, or one for each of several problems."""

    coefficients: Float[Tensor, "*problems n"]
    intercept: Float[Tensor, "*problems 1"]

    def logits(self, kernel: Float[Tensor, "*problems m n"]) -> Float[Tensor, "*problems m"]:
        """For rows whose dot products with the fitted ones are given."""
        # Unlike a matrix product, this does not copy a kernel that several problems share.
        return torch.einsum("...mn,...n->...m", kernel, self.coefficients) + self.intercept


def kernels(
    train: Float[Tensor, "n width"], test: Float[Tensor, "m width"]
) -> tuple[Float[Tensor, "n n"], Float[Tensor, "m n"]]:
    """Dot products with the training rows. Centring changes no fit, and keeps float32 accurate."""
    mean = train.mean(dim=0)
    train, test = train - mean, test - mean
    own, other = (product(rows, train.T).cpu().double() for rows in (train, test))
    # Rounding leaves slightly negative eigenvalues, along which a weak penalty would have no minimum.
    own.diagonal().mul_(1 + 1e-5)
    return (own + own.T) / 2, other


def fit(
    kernel: Kernel,
    y: Bool[Tensor, "*problems n"],
    c: float,
    used: Bool[Tensor, "*problems n"] | None = None,
    start: Fit | None = None,
) -> Fit:
    """Newton's method on the `used` rows, for all problems at once."""
    weight = c * (torch.ones_like(y) if used is None else used).double()
    sign = 2 * y.double() - 1
    now = start or Fit(torch.zeros_like(weight), torch.zeros_like(weight[..., :1]))

    def objective(at: Fit, logits: Tensor) -> Tensor:
        terms = weight * softplus(-sign * logits) + at.coefficients * (logits - at.intercept) / 2
        return terms.sum(dim=-1, keepdim=True)

    logits = now.logits(kernel)
    value = objective(now, logits)
    for _ in range(100):
        target = _newton_target(kernel, sign, weight, logits)
        moved, size = target.logits(kernel), torch.ones_like(value)
        for _ in range(30):
            trial = Fit(*(a.lerp(b, size) for a, b in zip(now, target, strict=True)))
            lower = objective(trial, logits.lerp(moved, size))
            if not (worse := lower > value * (1 + 1e-10)).any():
                break
            size = torch.where(worse, size / 2, size)
        settled = (value - lower <= 1e-6 * value).all()
        now, logits, value = trial, logits.lerp(moved, size), lower
        if settled:
            break
    return now


def _newton_target(kernel: Kernel, sign: Tensor, weight: Tensor, logits: Tensor) -> Fit:
    """The minimum of the quadratic model: `(I + W K) a + W b = W f + g`, where `a` sums to 0."""
    wrong = torch.sigmoid(-sign * logits)
    curvature = weight * (wrong * (1 - wrong)).clamp(min=1e-30)
    root = curvature.sqrt()[..., None]
    sides = torch.stack([curvature * logits + weight * sign * wrong, curvature], dim=-1)
    system = (root * kernel).mul_(root.mT)
    system.diagonal(dim1=-2, dim2=-1).add_(1)
    scaled = torch.where(root > 0, sides / root, 0)
    lower = torch.linalg.cholesky(system.mT)  # It is symmetric, and in this layout nothing is transposed.
    solved = solve_triangular(lower.mT, solve_triangular(lower, scaled, upper=False), upper=True)
    free, per_intercept = (root * solved).unbind(dim=-1)
    intercept = free.sum(dim=-1, keepdim=True) / per_intercept.sum(dim=-1, keepdim=True)
    return Fit(free - intercept * per_intercept, intercept)


def cross_validated(kernel: Float[Tensor, "draws n n"], y: Bool[Tensor, "n"]) -> Fit:
    """As `LogisticRegressionCV`: of ten strengths, the first with the best accuracy over five folds."""
    # A few draws at a time stay in the cache, and don't wait for the slowest of all to converge.
    parts = [_cross_validated(some, y) for some in kernel.split(max(1, _ENTRIES_AT_ONCE // len(y) ** 2))]
    return Fit(*map(torch.cat, zip(*parts, strict=True)))


def _cross_validated(kernel: Float[Tensor, "draws n n"], y: Bool[Tensor, "n"]) -> Fit:
    splits = StratifiedKFold(min(5, int(y.sum()), int((~y).sum()))).split(y.numpy(), y.numpy())
    folds = [np.isin(np.arange(len(y)), kept) for kept, _ in splits]
    # The last problem has every row, so that the refit comes with the path.
    used = torch.tensor(np.array([*folds, np.ones(len(y), bool)]))
    kernel, used, held = kernel[:, None], used.expand(len(kernel), -1, -1), ~used[:-1]
    found, path, accuracies = None, [], []
    for c in _STRENGTHS:
        found = fit(kernel, y, c, used, found)
        right = (found.logits(kernel)[:, :-1] > 0) == y
        accuracies.append(((right & held).sum(dim=2) / held.sum(dim=1).double()).mean(dim=1))
        path.append(Fit(*(part[:, -1] for part in found)))
    best = torch.stack(accuracies).round(decimals=9).argmax(dim=0)
    return Fit(*(torch.stack(parts)[best, torch.arange(len(best))] for parts in zip(*path, strict=True)))
