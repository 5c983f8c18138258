"""The default solver: pick a ridge, select tokens, fit their weights."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tokmix_lens.mixture.logistic import fit_weights
from tokmix_lens.mixture.ridge import choose_ridge
from tokmix_lens.mixture.selection import select_tokens


class Mixture(NamedTuple):
    """`logits = (x - x.mean(0)) @ atoms[rows].T @ weights + bias`, on the CPU."""

    rows: Int[Tensor, "k"]
    weights: Float[Tensor, "k classes"]
    bias: Float[Tensor, "classes"]
    ridge: float | None = None


def solve(
    x: Float[Tensor, "n d_model"],
    y: Int[Tensor, "n"],
    atoms: Float[Tensor, "vocab d_model"],
    k: int,
    ridge: float | None,
) -> Mixture:
    """Fit a mixture of at most `k` tokens. With `ridge=None` the penalty is chosen on these rows."""
    x = x - x.mean(dim=0)
    # One scalar, not one for each dimension, so that the direction stays a sum of atoms.
    scale = torch.linalg.vector_norm(x, dim=1).square().mean().sqrt().item() / x.shape[1] ** 0.5
    x /= scale
    targets = torch.nn.functional.one_hot(y).to(x)
    targets -= targets.mean(dim=0)
    metric = x.T @ x / len(x)
    ridge, noise = choose_ridge(x, targets, metric, ridge)
    metric.diagonal().add_(ridge)
    rows = select_tokens(atoms, metric, x.T @ targets / len(x), k)
    if not len(rows):
        raise ValueError(
            "No token tells the classes apart: their mean activations are the same. Check the labels."
        )
    weights, bias = fit_weights(x, y, atoms[rows], ridge * noise, noise)
    return Mixture(rows.cpu(), weights / scale, bias, ridge)
