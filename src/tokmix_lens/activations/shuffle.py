"""Shuffle more rows than fit in memory.

Rows are drawn in short runs from all over the data, into a pile that fits; the pile is then shuffled row
by row. The order depends on the seed alone, so a run can start anywhere without reading what came before.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

MEMORY = 2**28
"""Bytes in a pile, by default."""
_RUNS_IN_A_PILE = 8192  # By default a run is then 32 kB, which disks read at nearly full speed.


class Pile(NamedTuple):
    """Rows that have not been read yet. `read` gives tensors that each have an entry for every row."""

    size: int
    read: Callable[[], tuple[Tensor, ...]]


def pile_rows(width: int, memory: int) -> int:
    """How many float32 rows fit in `memory` bytes."""
    return max(1, memory // (4 * width))


def one_epoch(n: int, width: int, memory: int, seed: int, epoch: int) -> Iterator[Int[np.ndarray, "rows"]]:
    """Deal the numbers below `n` into piles of about equal size, each in ascending order."""
    capacity = pile_rows(width, memory)
    run = max(1, capacity // _RUNS_IN_A_PILE)
    runs = np.random.default_rng([seed, 0, epoch]).permutation(-(-n // run))
    for chosen in np.array_split(runs, max(1, -(-n // capacity))):
        numbers = (np.sort(chosen)[:, None] * run + np.arange(run)).ravel()
        yield numbers[numbers < n]


def serve(piles: Iterable[Pile], batch_size: int, seed: int, skip: int = 0) -> Iterator[tuple[Tensor, ...]]:
    """Shuffled batches, which run on from one pile into the next. The first `skip` rows are passed over."""
    pieces: list[tuple[Tensor, ...]] = []
    wanted = batch_size
    for number, pile in enumerate(piles):
        if skip >= pile.size:
            skip -= pile.size
            continue
        columns = pile.read()
        order = torch.from_numpy(np.random.default_rng([seed, 1, number]).permutation(pile.size)[skip:])
        order, skip = order.to(columns[0].device), 0
        while len(order):
            chosen, order = order[:wanted], order[wanted:]
            pieces.append(tuple(column.index_select(0, chosen) for column in columns))
            wanted -= len(chosen)
            if not wanted:
                yield _joined(pieces)
                pieces, wanted = [], batch_size
        del columns  # Or two piles would be held while the next is read.
    if pieces:
        yield _joined(pieces)


def _joined(pieces: list[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    return pieces[0] if len(pieces) == 1 else tuple(map(torch.cat, zip(*pieces, strict=True)))
