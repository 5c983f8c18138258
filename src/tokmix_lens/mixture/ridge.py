"""Choose the ridge penalty from the training rows, with no refits."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

# With few rows the likelihood runs off to either end, and both ends suit a few tokens badly.
_GRID = torch.logspace(-3, 0.25, 27, dtype=torch.float64)


class Ridge(NamedTuple):
    """A penalty for least squares on rows of unit variance, and the noise that it leaves."""

    strength: float
    noise: float
    """Unexplained variance for each free class. It stands in for the logistic loss's curvature."""


def choose_ridge(
    x: Float[Tensor, "n d_model"],
    targets: Float[Tensor, "n classes"],
    covariance: Float[Tensor, "d_model d_model"],
    fixed: float | None,
) -> Ridge:
    """Maximise the marginal likelihood of a dense ridge regression on centred rows and targets.

    One eigendecomposition gives it for every penalty. A `fixed` penalty is kept, and gets its noise.
    """
    n, width = x.shape
    if n > 2 * width:
        spectrum, basis = torch.linalg.eigh(covariance)
        explained = (basis.T @ (x.T @ targets) / n).double().square().sum(dim=1)
    else:  # Few rows can be fitted exactly, and what is left over then needs float64.
        left, singular, _ = torch.linalg.svd(x.double(), full_matrices=False)
        spectrum = singular.square() / n
        explained = spectrum * (left.T @ targets.double()).square().sum(dim=1) / n
    spectrum, explained = spectrum.double().clamp(min=0).cpu(), explained.cpu()
    grid = (_GRID if fixed is None else _GRID.new_tensor([fixed]))[:, None]
    total = targets.double().square().sum().item() / n
    left_over = (total - (explained / (spectrum + grid)).sum(dim=1)).clamp(min=1e-6 * total)
    best = ((n - 1) * left_over.log() + torch.log1p(spectrum / grid).sum(dim=1)).argmin()
    return Ridge(grid[best].item(), left_over[best].item() / (targets.shape[1] - 1))
