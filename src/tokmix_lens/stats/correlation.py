"""Pearson's r for many columns at once."""

from jaxtyping import Float
from torch import Tensor


def correlations(target: Float[Tensor, "n"], columns: Float[Tensor, "n k"]) -> Float[Tensor, "k"]:
    """Pearson's r with each column, and 0 where either is constant."""
    target, columns = (target - target.mean()).to(columns), columns - columns[:1]
    columns = columns.sub_(columns.mean(dim=0))
    r = (target / target.norm()) @ columns / columns.square().sum(dim=0).sqrt()
    return r.nan_to_num(0, 0, 0).clamp(-1, 1)


def unit_columns(z: Float[Tensor, "n k"]) -> Float[Tensor, "n k"]:
    """Centred and of length 1, so that a product of two is their correlation. A constant column is 0."""
    z = z - z[:1]
    z -= z.mean(dim=0)
    return z.div_(z.norm(dim=0).clamp(min=1e-30))
