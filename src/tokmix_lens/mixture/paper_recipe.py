"""The Token-Mixture paper's recipe (its section 3.2 and appendix C.3).

A step's cost is reading the head, so several sites are fitted in the same products, and every budget
shares the first epoch.
"""

import copy
import math
from collections.abc import Iterator, Sequence

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from tokmix_lens.core.kernels import product
from tokmix_lens.mixture.solver import Mixture

BATCH, RATE, WEIGHT_DECAY = 128, 1e-3, 0.01


def epochs_for(n_rows: int) -> int:
    """The paper's three, or on few rows as many as make up its shortest run, which had 110 steps."""
    return max(3, math.ceil(110 / math.ceil(n_rows / BATCH)))


@torch.no_grad()
def solve_paper(
    x: Float[Tensor, "sites n d_model"],
    y: Int[Tensor, "n"],
    atoms: Float[Tensor, "vocab d_model"],
    ks: Sequence[int],
    *,
    epochs: int,
    seed: int,
    l1: float = 0.0,
) -> Iterator[list[Mixture]]:
    """AdamW on `weights = relu(beta)`: every token in the first epoch, then the `k` heaviest in each.

    Yields each site's mixture, for one `k` after another. The paper gives no initial `beta`, and zero would
    get no gradient, so it is drawn from N(0, 1e-3^2). `l1` penalises the sum of the weights.
    """
    generator = torch.Generator().manual_seed(seed)
    wanted = torch.nn.functional.one_hot(y).to(atoms)
    start = 1e-3 * torch.randn(len(atoms), wanted.shape[1], generator=generator)
    beta, bias = start.T.repeat(len(x), 1, 1).to(atoms), atoms.new_zeros(len(x), wanted.shape[1], 1)
    orders = [torch.randperm(len(y), generator=generator) for _ in range(epochs)]

    def run_epoch(optimiser: torch.optim.Optimizer, order: Tensor, k: int) -> _Active:
        beta, bias = optimiser.param_groups[0]["params"]
        active = _Active(atoms, beta, k)
        for batch in order.split(BATCH):
            rows, weights = x[:, batch], active.weights(beta)
            error = ((active.mix(weights) @ rows.mT + bias).softmax(dim=1) - wanted[batch].T) / len(batch)
            beta.grad = active.spread(active.score(error @ rows).add_(l1).mul_(weights > 0))
            bias.grad = error.sum(dim=2, keepdim=True)
            optimiser.step()
        return active

    warm = torch.optim.AdamW([beta, bias], lr=RATE, weight_decay=WEIGHT_DECAY, fused=True)
    active = run_epoch(warm, orders[0], len(atoms))
    for k in ks:
        optimiser = copy.deepcopy(warm)
        for order in orders[1:]:
            active = run_epoch(optimiser, order, k)
        beta, bias = optimiser.param_groups[0]["params"]
        vectors = active.mix(active.weights(beta)).double().cpu()
        at_mean = (bias.cpu() + vectors @ x.mean(dim=1).double().cpu()[..., None])[..., 0]
        every = active.spread(active.weights(beta)).mT.cpu()
        used = [weights.sum(dim=1).nonzero()[:, 0] for weights in every]
        yield [Mixture(rows, every[i, rows].double(), vectors[i], at_mean[i]) for i, rows in enumerate(used)]


class _Active:
    """Each site's `k` heaviest tokens. While they are few, the others are left out of the products."""

    def __init__(self, atoms: Tensor, beta: Float[Tensor, "sites classes vocab"], k: int) -> None:
        self._atoms, self._shape = atoms, beta.shape
        self._index: Tensor | None = None
        self._mask: Tensor | None = None
        if k < len(atoms):
            rows = beta.relu().sum(dim=1).topk(k).indices
            index = rows[:, None].expand(-1, beta.shape[1], -1)
            if len(beta) * k <= len(atoms) // 4:
                self._index, self._atoms = index, atoms[rows]
            else:
                self._mask = torch.zeros_like(beta).scatter_(2, index, 1.0)

    def weights(self, beta: Tensor) -> Tensor:
        if self._index is not None:
            return beta.gather(2, self._index).relu_()
        return beta.relu() if self._mask is None else beta.relu().mul_(self._mask)

    def spread(self, values: Tensor) -> Tensor:
        """From the layout of `weights` to that of `beta`."""
        if self._index is None:
            return values
        return values.new_zeros(self._shape).scatter_(2, self._index, values)

    def mix(self, weights: Tensor) -> Float[Tensor, "sites classes d_model"]:
        return _times(weights, self._atoms)

    def score(self, vectors: Float[Tensor, "sites classes d_model"]) -> Tensor:
        return _times(vectors, self._atoms.mT)


def _times(a: Tensor, b: Tensor) -> Tensor:
    if b.ndim == 3:
        return a @ b
    stacked = product(rearrange(a, "sites classes k -> (sites classes) k"), b)
    return rearrange(stacked, "(sites classes) n -> sites classes n", sites=len(a))
