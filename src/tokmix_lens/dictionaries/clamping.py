"""Move rows along given vectors until some dense codes, encoded again, are at their targets.

Each code's vector also moves the other chosen codes, and under a norm it changes the scale of them all.
"""

from typing import NamedTuple

import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import one_hot, pad

from tokmix_lens.activations.rows import StreamRows
from tokmix_lens.core.kernels import product
from tokmix_lens.dictionaries.autoencoder import CodeValues

Vectors = Float[Tensor, "k d_model"]
_MOST_ITERATIONS = 60
_ROUNDING, _LARGEST_MISS = 1e-4, 0.01
_LONGEST_DETOUR = 4  # Times the move that would do if the scale stayed as it is.


class RowScales(NamedTuple):
    """The spread `sqrt(x @ form @ x + epsilon)` by which each group of codes is divided; `x = [row; 1]`."""

    forms: Float[Tensor, "groups d_model+1 d_model+1"]
    epsilon: float

    def with_slopes(
        self, rows: StreamRows
    ) -> tuple[Float[Tensor, "n groups"], Float[Tensor, "n groups d_model"]]:
        x = pad(rows, (0, 1), value=1.0)
        formed = einsum(x, self.forms, "n i, group i j -> n group j")
        scales = ((formed * x[:, None]).sum(dim=2).clamp(min=0) + self.epsilon).sqrt()
        return scales, formed[..., :-1] / scales[..., None]


class Readout(NamedTuple):
    """Some codes as `((row - centre) @ weight.T + bias) / scale + shift`. Without `scales`, it is 1."""

    centre: Float[Tensor, "d_model"]
    weight: Float[Tensor, "k d_model"]
    bias: Float[Tensor, "k"]
    shift: Float[Tensor, "k"]
    scales: RowScales | None = None
    group: Int[Tensor, "k"] | None = None

    def read(self, rows: StreamRows) -> CodeValues:
        rows = rows - self.centre
        codes = product(rows, self.weight.T) + self.bias
        if self.scales:
            codes = codes / self.scales.with_slopes(rows)[0][:, self.group]
        return codes + self.shift

    def move_by(
        self, rows: StreamRows, vectors: Vectors, decoder: Vectors, gap: CodeValues
    ) -> tuple[StreamRows, Bool[Tensor, "n"]]:
        """The sum of `vectors` that moves each row's codes by `gap`, and the rows for which one exists.

        Under a norm, a move along `vectors` also raises the scale, and codes can level off short of their
        targets. Such a row gets the move that would have sufficed at its first scale, and the rest along the
        `decoder`, which raises the scale least.
        """
        change, miss = self._along(rows, vectors, gap)
        if self.scales is None:
            return change, miss <= _LARGEST_MISS
        plain = gap * self.scales.with_slopes(rows - self.centre)[0][:, self.group] @ self._moves(vectors)
        short = ~(miss <= _ROUNDING) | (change.norm(dim=1) > _LONGEST_DETOUR * plain.norm(dim=1))
        if short.any():
            moved = (rows + plain)[short]
            left = gap[short] + self.read(rows[short]) - self.read(moved)
            rest, miss[short] = self._along(moved, decoder, left)
            change = change.index_put((short,), plain[short] + rest)
        return change, miss <= _LARGEST_MISS

    def _moves(self, vectors: Vectors) -> Vectors:
        """Sums of `vectors`: row i adds 1 to code i's numerator, and nothing to the other chosen codes'."""
        return torch.linalg.solve_ex(vectors @ self.weight.T, vectors).result

    def _along(
        self, rows: StreamRows, vectors: Vectors, gap: CodeValues
    ) -> tuple[StreamRows, Float[Tensor, "n"]]:
        """The move, and by how much it misses, as a share of the codes' sizes."""
        moves = self._moves(vectors)
        change = gap @ moves if self.scales is None else self._with_rescaling(rows, gap, moves)
        with torch.no_grad():
            before = self.read(rows)
            miss = (self.read(rows + change) - before - gap).abs()
            sizes = gap.abs() + (before - self.shift).abs() + self.shift.abs()
            return change, (miss / (sizes + sizes.mean()).clamp(min=1e-30)).amax(dim=1)

    def _with_rescaling(self, rows: StreamRows, gap: CodeValues, moves: Vectors) -> StreamRows:
        """A move changes the scales, which the numerators must follow. Newton's method finds by how much."""
        scales, group = self.scales, self.group
        assert scales is not None
        assert group is not None
        centred, now = rows - self.centre, self.read(rows) - self.shift
        start = scales.with_slopes(centred)[0]
        fixed = gap * start[:, group] @ moves
        per_growth = (now + gap)[:, None] * one_hot(group, start.shape[1]).T @ moves
        identity = torch.eye(start.shape[1], dtype=centred.dtype, device=centred.device)

        def change(growth: Float[Tensor, "n groups"]) -> StreamRows:
            return fixed + (growth[..., None] * per_growth).sum(dim=1)

        def newton_step(growth: Float[Tensor, "n groups"]) -> Float[Tensor, "n groups"]:
            found, slopes = scales.with_slopes(centred + change(growth))
            jacobian = (identity - slopes @ per_growth.mT).detach()
            return torch.linalg.solve_ex(jacobian, found - start - growth).result

        growth = torch.zeros_like(start)
        with torch.no_grad():
            for _ in range(_MOST_ITERATIONS):
                step = newton_step(growth)
                growth = growth + step
                if not (step.abs() > 1e-3 * (start + growth).abs()).any():
                    break
        growth = growth.nan_to_num(0, 0, 0)  # A row with no solution must not spoil the others' gradients.
        return change(growth + newton_step(growth))  # The last step carries the solution's gradients.
