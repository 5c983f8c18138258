"""Move rows along chosen features' decoder vectors until those features, encoded again, are at their targets.

A feature that is off and should stay off asks for nothing, so each row solves only for the few that are on
or should be. One that the move turns on by accident joins them in the next round.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

Rows = Float[Tensor, "n d_model"]
Chosen = Float[Tensor, "n k"]
_MOST_ROUNDS = 100
_EXACT_ROUNDS = 10


class SparseReadout(NamedTuple):
    """How the chosen features depend on a row."""

    codes: Callable[[Rows], Chosen]
    before_gate: Callable[[Rows], Chosen]
    """What each would be if it were on."""
    scales: Callable[[Rows], Float[Tensor, "n 1"] | float]
    felt: Float[Tensor, "k d_model"]
    """The part of each decoder vector that the encoder reads."""
    weight: Float[Tensor, "k d_model"]


def reach_sparse(
    readout: SparseReadout, rows: Rows, vectors: Float[Tensor, "k d_model"], now: Chosen, wanted: Chosen
) -> tuple[Rows, Bool[Tensor, "n"], Bool[Tensor, "n"]]:
    """The change, the rows where it fails, and those where the SAE's gate hides its success."""
    tolerance = 1e-3 * (wanted.abs() + now.abs()).detach()
    held, change = wanted != 0, torch.zeros_like(rows)
    for turn in range(_MOST_ROUNDS):
        moved = rows + change
        gap = wanted - torch.where((now == 0) & (wanted != 0), readout.before_gate(moved), now)
        missed = (gap.abs() > tolerance).any(dim=1)
        still_on = turn < _EXACT_ROUNDS and ((wanted == 0) & (now != 0)).any()
        if turn and not missed.any() and not still_on:
            break
        held, tolerance = held | (now != 0), torch.maximum(tolerance, 1e-3 * now.detach().abs())
        # A feature is taken a little past zero, so that rounding can't leave it just on.
        gap = torch.where(wanted == 0, gap + gap.sign() * tolerance / 2, gap)
        change = change + _solved(readout, held, gap) @ vectors * readout.scales(moved)
        now = readout.codes(rows + change)
    missed = missed | ~change.isfinite().all(dim=1)
    return change, missed, ((now == 0) & (wanted != 0)).any(dim=1)


def _solved(readout: SparseReadout, held: Bool[Tensor, "n k"], gap: Chosen) -> Chosen:
    """How much of each held feature's vector closes each row's gaps."""
    if not held.any():
        return gap * 0
    used = held.any(dim=0).nonzero()[:, 0]
    effects = readout.weight[used] @ readout.felt[used].T
    real, slots = held[:, used].float().topk(int(held.sum(dim=1).max()), dim=1)
    padding = torch.eye(slots.shape[1], dtype=gap.dtype, device=gap.device)
    systems = torch.where(
        real[:, :, None] * real[:, None] > 0, effects[slots[:, :, None], slots[:, None]], padding
    )
    amounts = torch.linalg.solve_ex(systems, (gap.gather(1, used[slots]) * real)[..., None]).result[..., 0]
    return torch.zeros_like(gap).scatter(1, used[slots], amounts)
