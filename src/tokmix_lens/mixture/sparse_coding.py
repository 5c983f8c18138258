"""Rebuild vectors from a few atoms with non-negative weights: by a budget, or by a lasso."""

import math
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.optimize import nnls
from torch import Tensor
from torch.nn.functional import embedding

from tokmix_lens.core.kernels import product

Atoms = Float[Tensor, "vocab d_model"]
_OVERSHOOTS = (0.8, 0.4, 0.15)
_CANDIDATES = 128
_COLLINEAR = 1e-4
_NEGLIGIBLE = 1e-9  # Of a vector's squared length.
_ENTRIES_AT_ONCE = 2**25


class Sparse(NamedTuple):
    """One vector as `weights @ atoms[rows]`."""

    rows: Int[Tensor, "k"]
    weights: Float[Tensor, "k"]


class _State(NamedTuple):
    """Least-squares fits on unit atoms. A slot of weight 0 is empty."""

    rows: Int[Tensor, "batch slots"]
    weights: Float[Tensor, "batch slots"]
    error: Float[Tensor, "batch"]


def by_budget(vectors: Float[Tensor, "n d_model"], atoms: Atoms, k: int) -> list[Sparse]:
    """At most `k` atoms for each vector, with the weights that rebuild it best.

    Orthogonal matching pursuit gives a start. Each later round adds past `k` by exact gains, drops the least
    useful, and is kept if it is closer.
    """
    k = min(k, *atoms.shape)
    inverse = 1 / torch.linalg.vector_norm(atoms, dim=1)
    inverse, found = torch.where(inverse.isfinite(), inverse, 0), []
    entries_each = max(len(atoms), (k + _CANDIDATES) * atoms.shape[1])
    for part in vectors.split(max(1, _ENTRIES_AT_ONCE // entries_each)):
        lengths = part.double().norm(dim=1, keepdim=True)
        target = (part / lengths).to(atoms)
        state = _matching_pursuit(target, atoms, inverse, k)
        for share in _OVERSHOOTS:
            extra = min(math.ceil(k * share), _CANDIDATES // 2)
            state = _better(state, _round(state, target, atoms, inverse, extra=extra, k=k))
        weights = (state.weights * inverse[state.rows]).cpu() * lengths.cpu()
        found += [Sparse(r[w > 0], w[w > 0]) for r, w in zip(state.rows.cpu(), weights, strict=True)]
    return found


def _matching_pursuit(
    target: Float[Tensor, "batch d_model"], atoms: Atoms, inverse: Tensor, k: int
) -> _State:
    """Take `k` times the atom nearest to what is left. One reading of the atoms serves the whole batch."""
    basis, left = target.new_zeros(len(target), k, atoms.shape[1]), target.clone()
    rows, filled = torch.zeros_like(basis[..., 0]).long(), torch.zeros_like(basis[..., 0]).bool()
    for step in range(k):
        along, rows[:, step] = _nearness(left, atoms, inverse).max(dim=1)
        new, earlier = _unit_atoms(atoms, rows[:, step, None], inverse[rows[:, step, None]]), basis[:, :step]
        for _ in range(2):  # Once leaves too much rounding among atoms that are alike.
            new = new - new @ earlier.mT @ earlier
        novelty = new.square().sum(dim=2)
        filled[:, step] = (along > _NEGLIGIBLE**0.5) & (novelty[:, 0] > _COLLINEAR)
        basis[:, step] = torch.where(filled[:, step, None], new[:, 0] * novelty.rsqrt(), 0)
        left -= basis[:, step] * (basis[:, step] * left).sum(dim=1, keepdim=True)
    return _State(rows, *_pruned(_unit_atoms(atoms, rows, inverse[rows] * filled), filled, target, k))


def _nearness(
    left: Float[Tensor, "batch d_model"], atoms: Atoms, inverse: Tensor
) -> Float[Tensor, "batch vocab"]:
    return (product(left, atoms.T) if len(left) >= 16 else (atoms @ left.T).T).mul_(inverse)


def _round(state: _State, target: Tensor, atoms: Atoms, inverse: Tensor, *, extra: int, k: int) -> _State:
    """Add up to `extra` atoms to each fit, and cut it back to `k` positive weights."""
    each, filled = torch.arange(len(target), device=target.device), state.weights > 0
    held = _unit_atoms(atoms, state.rows, inverse[state.rows] * filled)
    left = target - (state.weights.to(held)[:, None] @ held)[:, 0]
    along, ids = _nearness(left, atoms, inverse).topk(min(_CANDIDATES, len(atoms)), dim=1, sorted=False)
    pool = _unit_atoms(atoms, ids, inverse[ids])
    # The candidates' coordinates in an orthonormal basis of the atoms that are held.
    lower = torch.linalg.cholesky(_gram(held, filled))
    factor = torch.linalg.solve_triangular(lower, (held @ pool.mT).double(), upper=False)
    along, novelty = along.double(), 1 - factor.square().sum(dim=1)
    picks, useful = [], []
    for _ in range(extra):
        gain, best = torch.where(novelty > _COLLINEAR, along.relu().square() / novelty, 0).max(dim=1)
        column = (pool[each, best][:, None] @ pool.mT).double() - factor[each, :, best][:, None] @ factor
        weight = torch.where(gain > _NEGLIGIBLE, novelty[each, best].rsqrt(), 0)[:, None]
        new = column[:, 0] * weight
        along, novelty = along - new * along[each, best][:, None] * weight, novelty - new.square()
        factor = torch.cat([factor, new[:, None]], dim=1)
        picks.append(best)
        useful.append(gain > _NEGLIGIBLE)
    picked, added = torch.stack(picks, dim=1), torch.stack(useful, dim=1)
    held = torch.cat([held, pool[each[:, None], picked] * added[..., None]], dim=1)
    rows = torch.cat([state.rows, ids.gather(1, picked)], dim=1)
    weights, error = _pruned(held, torch.cat([filled, added], dim=1), target, k)
    weights, order = weights.topk(k, dim=1)
    return _State(rows.gather(1, order), weights, error)


def _pruned(held: Tensor, filled: Tensor, target: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Least-squares weights and their error, after dropping negative ones and then the least useful."""
    each, filled = torch.arange(len(held), device=held.device), filled.clone()
    precision = torch.cholesky_inverse(torch.linalg.cholesky(_gram(held, filled)))
    weights = (precision @ (held @ target[..., None]).double())[..., 0]
    while True:
        cost = torch.where(filled, weights * weights.abs() / precision.diagonal(dim1=1, dim2=2), torch.inf)
        least, place = cost.min(dim=1)
        if not (drop := (least <= _NEGLIGIBLE) | (filled.sum(dim=1) > k)).any():
            weights = weights * filled
            return weights, (target - (weights.to(held)[:, None] @ held)[:, 0]).double().square().sum(dim=1)
        column = precision[each, place]
        scaled = torch.where(drop[:, None], column / column[each, place][:, None], 0)
        weights = weights - scaled * weights[each, place][:, None]
        precision.baddbmm_(scaled[..., None], column[:, None], alpha=-1)
        filled[each[drop], place[drop]] = False


def _better(old: _State, new: _State) -> _State:
    keep = (old.error < new.error)[:, None]
    return _State(
        old.rows.where(keep, new.rows), old.weights.where(keep, new.weights), old.error.minimum(new.error)
    )


def _unit_atoms(atoms: Atoms, rows: Tensor, scales: Tensor) -> Float[Tensor, "batch slots d_model"]:
    return embedding(rows, atoms).mul_(scales[..., None])


def _gram(held: Tensor, filled: Tensor) -> Float[Tensor, "batch slots slots"]:
    wide = held.double()  # Raw atoms are so alike that float32 can leave this short of positive definite.
    return wide @ wide.mT + torch.diag_embed((~filled).double() + 1e-12)


def by_lasso(vector: Float[Tensor, "d_model"], atoms: Atoms, penalty: float) -> Sparse:
    """The weights >= 0 that minimise `|weights @ atoms - vector|^2 + penalty * sum(weights)`.

    The rebuilt vector is the shortest `x` with `atoms @ (vector - x) <= penalty / 2`. That is solved exactly
    as a non-negative least-squares problem, on a set of atoms that grows until none breaks its bound.
    """
    length = vector.double().norm().item()
    target, bound = vector.double().cpu() / length, penalty / (2 * length)
    rows, weights, left = torch.zeros(0, dtype=torch.long), target.new_zeros(0), target
    lengths = torch.linalg.vector_norm(atoms, dim=1).cpu().clamp(min=1e-30)
    while True:
        excess = ((atoms @ left.to(atoms)).cpu() - bound) / lengths
        excess[rows] = 0
        worst, new = excess.topk(min(max(_CANDIDATES, len(rows)), len(atoms)))
        if not (worst > 1e-6).any():
            return Sparse(rows[weights > 0], weights[weights > 0] * length)
        rows = torch.cat([rows, new[worst > 1e-6]])
        chosen = atoms[rows].double().cpu()
        system = torch.cat([chosen, (chosen @ target - bound)[:, None]], dim=1) / lengths[rows, None]
        goal = np.append(np.zeros(len(target)), 1.0)
        solution = torch.from_numpy(nnls(system.T.numpy(), goal, maxiter=50 * len(rows))[0])
        weights = solution / lengths[rows] / (1 - system[:, -1] @ solution)
        left = target - weights @ chosen
