"""Shuffle more rows than fit in memory.

Rows are drawn in short runs from all over the data, into a chunk that fits; the chunk is then shuffled
row by row. The order depends on the seed alone, so a run can start anywhere without reading what came before.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

MEMORY = 2**28
"""Bytes in a chunk, by default."""
_RUNS_IN_A_CHUNK = 8192  # By default a run is then 32 kB, which disks read at nearly full speed.


class Chunk(NamedTuple):
    """Rows that fit in memory together, and have not been read yet."""

    size: int
    read: Callable[[], Tensor]


def rows_that_fit(width: int, memory: int) -> int:
    """How many float32 rows fit in `memory` bytes."""
    return max(1, memory // (4 * width))


def one_epoch(
    take: Callable[[Int[np.ndarray, "rows"]], Tensor], n: int, *, capacity: int, seed: int, epoch: int = 0
) -> Iterator[Chunk]:
    """Deal `n` rows into chunks of up to about `capacity`. `take` is given their numbers, ascending."""
    run = max(1, capacity // _RUNS_IN_A_CHUNK)
    runs = np.random.default_rng([seed, 0, epoch]).permutation(-(-n // run))
    for chosen in np.array_split(runs, max(1, -(-n // capacity))):
        numbers = (np.sort(chosen)[:, None] * run + np.arange(run)).ravel()
        numbers = numbers[numbers < n]
        yield Chunk(len(numbers), partial(take, numbers))


def shuffled_batches(chunks: Iterable[Chunk], batch_size: int, seed: int, skip: int = 0) -> Iterator[Tensor]:
    """Batches, which run on from one chunk into the next. The first `skip` rows are passed over."""
    pieces: list[Tensor] = []
    wanted = batch_size
    for number, chunk in enumerate(chunks):
        if skip >= chunk.size:
            skip -= chunk.size
            continue
        rows = chunk.read()
        order = torch.from_numpy(np.random.default_rng([seed, 1, number]).permutation(chunk.size)[skip:])
        order, skip = order.to(rows.device), 0
        while len(order):
            chosen, order = order[:wanted], order[wanted:]
            pieces.append(rows.index_select(0, chosen))
            wanted -= len(chosen)
            if not wanted:
                yield pieces[0] if len(pieces) == 1 else torch.cat(pieces)
                pieces, wanted = [], batch_size
        del rows  # Or two chunks would be held while the next is read.
    if pieces:
        yield torch.cat(pieces)
