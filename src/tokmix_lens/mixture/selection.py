"""Choose tokens by forward selection with swaps.

Tokens are ranked by what they add to a ridge regression of the class indicators. That needs only a
`[d_model, d_model]` metric and a `[d_model, classes]` target, never the rows. The whole vocabulary is read
a few times, to screen for candidates; exact gains are kept for those alone.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tokmix_lens.core.kernels import product

# The sizes at which the vocabulary is screened. They don't depend on k, so one run gives every k.
_SCREENS = {0, 2, 4, 7, *(round(10 ** (1 + step / 5)) for step in range(20))}
_ALWAYS_SWAP_TO = 10
_NEVER_SWAP_PAST = 100
_CANDIDATES_PER_SCREEN = 256
_SWAPS_IN_A_ROW = 20
_COLLINEAR = 1e-4  # The share of a token's variance that must be new.
_NEGLIGIBLE = 1e-7  # A gain too small to count, in variance of the class indicators.


def select_tokens(
    atoms: Float[Tensor, "vocab d_model"],
    metric: Float[Tensor, "d_model d_model"],
    target: Float[Tensor, "d_model classes"],
    ks: Sequence[int],
) -> list[Int[Tensor, "_chosen"]]:
    """For each `k`, up to so many rows `A` with `trace(target' A' (A metric A')^-1 A target)` large."""
    lengths = torch.linalg.vector_norm(atoms, dim=1).square().clamp(min=torch.finfo(atoms.dtype).tiny)
    pool, path = _Pool(atoms, metric, target), []

    def screen() -> None:
        missed = pool.unexplained().T.contiguous()  # In this layout the product is three times faster.
        promise = (atoms @ missed.T).square().sum(dim=1) / lengths
        promise[pool.ids] = -1
        count = min(max(_CANDIDATES_PER_SCREEN, len(pool.chosen)), len(atoms) - len(pool.ids))
        pool.extend(promise.topk(count).indices)

    for size in range(min(max(ks), *atoms.shape) + 1):
        if size and not pool.add():
            screen()
            if not pool.add():
                break
        if size in _SCREENS:
            screen()
        if size <= _ALWAYS_SWAP_TO or (size in _SCREENS and size <= _NEVER_SWAP_PAST):
            for _ in range(_SWAPS_IN_A_ROW):
                if not pool.swap():
                    break
        path.append(pool.ids[pool.chosen])
    return [path[min(k, len(path) - 1)] for k in ks]


class _Pool:
    """Candidate tokens, with what each would add beyond the chosen ones.

    `_factor` holds every candidate's coordinates in an orthonormal basis of the chosen tokens, under the
    metric. Its chosen rows are their Cholesky factor.
    """

    _factor: Tensor
    _residual: Tensor
    """Each candidate's covariance with what the chosen tokens leave unexplained."""
    _novelty: Tensor
    """Each candidate's variance beyond the chosen tokens."""

    def __init__(self, atoms: Tensor, metric: Tensor, target: Tensor) -> None:
        self._all_atoms, self._metric, self._target = atoms, metric, target
        self.ids = torch.zeros(0, dtype=torch.long, device=atoms.device)
        self.chosen: list[int] = []
        self._images = atoms[:0]
        self.extend(self.ids)

    def extend(self, ids: Tensor) -> None:
        self.ids = torch.cat([self.ids, ids])
        self._atoms = self._all_atoms[self.ids]
        self._images = torch.cat([self._images, product(self._all_atoms[ids], self._metric)])
        self._variance = (self._images * self._atoms).sum(dim=1).double()
        self._correlation = (self._atoms @ self._target).double()
        self._gram = (self._images @ self._atoms[self.chosen].T).double()
        self._refactor()

    def unexplained(self) -> Tensor:
        """The part of the target that the chosen tokens miss."""
        return self._target - self._images[self.chosen].T @ self._solution()[1].to(self._target.dtype)

    def add(self) -> bool:
        """Choose the candidate with the largest gain, if any has one."""
        gain = torch.where(self._usable(), self._residual.square().sum(dim=1) / self._novelty, 0)
        best = int(gain.argmax())
        if gain[best] < _NEGLIGIBLE:
            return False
        column, length = self._gram_column(best), self._novelty[best].sqrt()
        along = (column - self._factor @ self._factor[best]) / length
        self._residual = self._residual - torch.outer(along, self._residual[best] / length)
        self._novelty = self._novelty - along.square()
        self._factor = torch.cat([self._factor, along[:, None]], dim=1)
        self._gram = torch.cat([self._gram, column[:, None]], dim=1)
        self.chosen.append(best)
        return True

    def swap(self) -> bool:
        """Score every exchange of a chosen token for a candidate, and make the best if it gains."""
        if not self.chosen:
            return False
        inverse, weights = self._solution()
        pivots, sizes = inverse.square().sum(dim=0), weights.square().sum(dim=1)
        overlap = self._factor @ inverse  # Each candidate regressed on the chosen tokens.
        freed = overlap / pivots
        residual = self._residual.square().sum(dim=1, keepdim=True)
        residual = residual + freed * (2 * self._residual @ weights.T + freed * sizes)
        gain = residual / (self._novelty[:, None] + overlap * freed) - sizes / pivots
        gain[~self._usable()] = 0
        incoming, place = divmod(int(gain.argmax()), len(self.chosen))
        if gain[incoming, place] < 10 * _NEGLIGIBLE:
            return False
        self.chosen[place] = incoming
        self._gram[:, place] = self._gram_column(incoming)
        self._refactor()
        return True

    def _usable(self) -> Tensor:
        usable = self._novelty > _COLLINEAR * self._variance
        usable[self.chosen] = False
        return usable

    def _gram_column(self, candidate: int) -> Tensor:
        return (self._images @ self._atoms[candidate]).double()

    def _solution(self) -> tuple[Tensor, Tensor]:
        """The inverse Cholesky factor, and the chosen tokens' least-squares weights."""
        lower = self._factor[self.chosen]
        inverse = torch.linalg.solve_triangular(lower, torch.eye(len(lower)).to(lower), upper=False)
        return inverse, inverse.T @ (inverse @ self._correlation[self.chosen])

    def _refactor(self) -> None:
        block = self._gram[self.chosen]
        # Products in float32 can leave a nearly dependent set a hair short of positive definite.
        lower = torch.linalg.cholesky((block + block.T) / 2 + 1e-6 * block.diag().diag())
        self._factor = torch.linalg.solve_triangular(lower.T, self._gram, upper=True, left=False)
        explained = torch.linalg.solve_triangular(lower, self._correlation[self.chosen], upper=False)
        self._residual = self._correlation - self._factor @ explained
        self._novelty = self._variance - self._factor.square().sum(dim=1)
