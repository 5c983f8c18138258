"""The penalty on one code, `|g(z)|`, and its slope."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

Entries = Float[Tensor, "*shape"]
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554804934193349852946, 1.6732632423543772848170429916717


def penalty(surrogate: str, z: Entries) -> Entries:
    """`|g(z)|` for each entry."""
    if surrogate == "softplus":
        return functional.softplus(z, threshold=40)
    if surrogate == "exp":
        return z.exp()
    return (functional.elu(z) if surrogate == "elu" else functional.selu(z)).abs()


def slope(surrogate: str, z: Entries) -> Entries:
    """The derivative of `penalty`."""
    if surrogate == "softplus":
        return z.sigmoid()
    if surrogate == "exp":
        return z.exp()
    above, below = (1.0, 1.0) if surrogate == "elu" else (_SELU_SCALE, _SELU_SCALE * _SELU_ALPHA)
    return torch.where(z > 0, above, z.clamp(max=0).exp_().mul_(-below))
