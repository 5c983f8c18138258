"""Turn a tensor, `Activations`, a store or a live model into what a trainer needs."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tokmix_lens.activations.live import Live
from tokmix_lens.activations.outsized_rows import shortened, usual_norm, without_outsized
from tokmix_lens.activations.read_record import END, ReadRecord, mark_of_key, mark_of_rows
from tokmix_lens.activations.rows import Activations, Numbers, StreamRows, read_rows
from tokmix_lens.activations.shuffle import MEMORY, Chunk, one_epoch, rows_that_fit, shuffled_batches
from tokmix_lens.activations.text_hashes import sums_by_text
from tokmix_lens.core.checks import check_finite
from tokmix_lens.core.origin import Origin
from tokmix_lens.core.torchrun import ALONE, Ranks

_WHAT = "The training rows"
_MOST_HELD_OUT = 8192
SAMPLE_ROWS = 16384
_FEWEST_ROWS = 4


@dataclass(frozen=True)
class TrainingData:
    """Training rows, in an order that any run with the same seed repeats."""

    origin: Origin | None
    held_out: StreamRows
    """Never trained on. They don't depend on the seed, so runs on the same data can be compared."""
    sample: StreamRows
    """Some of the training rows, for statistics."""
    chunks: Callable[[int], Iterator[Chunk]]
    """For a seed, epoch after epoch. It ends only if the data can't be read again."""
    read_record: ReadRecord
    """What has been read."""

    def batches(self, batch_size: int, seed: int, done: int, device: torch.device) -> Iterator[StreamRows]:
        """Full batches, from the one after the first `done`."""

        def moved(chunk: Chunk) -> Chunk:
            return Chunk(chunk.size, lambda: chunk.read().to(device))

        batches = shuffled_batches(map(moved, self.chunks(seed)), batch_size, seed, done * batch_size)
        return (rows for rows in batches if len(rows) == batch_size)


class Standardiser:
    """Rows as a trainer sees them: without what the model ignores, centred, and scaled by one number.

    Outsized rows have no say in the centre or the scale. `shorten` also cuts them to the usual length.
    """

    def __init__(
        self,
        training: TrainingData,
        device: torch.device,
        standardise: bool = True,
        clip: float | None = None,
        shorten: bool = False,
    ) -> None:
        self._origin, self._clip = training.origin, clip
        sample = self._as_seen(training.sample.to(device))
        self._usual = usual_norm(sample.norm(dim=1), training.origin) if shorten else None
        sample = without_outsized(sample, training.origin)
        self.centre = sample.mean(dim=0)
        self.scale = (sample - self.centre).square().mean().sqrt()
        if not 0 < self.scale < torch.inf:
            raise ValueError(
                f"{_WHAT} must vary by a finite amount, but their spread is {self.scale:g}. Check the data."
            )
        if not standardise:
            self.centre, self.scale = torch.zeros_like(self.centre), torch.ones_like(self.scale)

    def __call__(self, rows: StreamRows) -> StreamRows:
        rows = self._as_seen(rows.to(self.centre.device))
        if self._usual is not None:
            rows = shortened(rows, self._usual)
        return (rows - self.centre).div_(self.scale)

    def _as_seen(self, rows: StreamRows) -> StreamRows:
        rows = rows if self._clip is None else rows.clamp(-self._clip, self._clip)
        return rows if self._origin is None else self._origin.as_seen(rows)


def as_training_data(
    data: Any,
    held_out: Any = None,
    ranks: Ranks = ALONE,
    memory: int = MEMORY,
    device: torch.device | None = None,
) -> TrainingData:
    """From any kind of data. Without `held_out`, a twentieth is set aside, up to 8,192 rows.

    Activations that fill under a third of a GPU `device`'s free memory are moved there once.
    """
    if isinstance(data, Activations | Tensor | np.ndarray):
        table = _RandomAccess(data, held_out)
        if device is not None and device.type == "cuda":
            table.move_if_small(device)
        return table.training_data(memory)
    if isinstance(data, Live):
        return _sequential(partial(_computed, data, ranks), data.repeatable, held_out, data.digest())
    if isinstance(data, Iterable) and not isinstance(data, str | dict) and not hasattr(data, "columns"):
        return _sequential(partial(_gathered, data, memory), not isinstance(data, Iterator), held_out)
    raise TypeError(
        f"{_WHAT} must be Activations of one site, a tensor, a stream or an iterable of batches, but are a "
        f"{type(data).__name__}. Use capture or stream for texts, and load for a store's folder."
    )


class _RandomAccess:
    """Rows that can be read in any order, less those held out."""

    def __init__(self, data: Activations | Tensor | np.ndarray, held_out: Any) -> None:
        self._given, self.origin = data, data.origin if isinstance(data, Activations) else None
        self.data = data if isinstance(data, Activations) else _flat(data, None, None)
        self.width = self.data.shape[1]
        if len(self.data) < _FEWEST_ROWS:
            raise ValueError(
                f"Training needs at least {_FEWEST_ROWS} rows, but has {len(self.data)}. Capture more."
            )
        held = held_out_rows(self.data) if held_out is None else np.arange(0)
        self.held_out = self._take(held) if held_out is None else _flat(held_out, self.origin, self.width)
        self.size, self._skips = len(self.data) - len(held), held - np.arange(len(held))

    def read(self, numbers: Numbers) -> StreamRows:
        """Rows by their number among those that are not held out."""
        return self._take(numbers + np.searchsorted(self._skips, numbers, side="right"))

    def move_if_small(self, device: torch.device) -> None:
        n_bytes = 4 * len(self.data) * self.width
        if isinstance(self.data, Activations) and 3 * n_bytes < torch.cuda.mem_get_info(device)[0]:
            rows, start = torch.empty(self.data.shape, dtype=torch.float32, device=device), 0
            for part in self.data.parts():
                rows[start : start + len(part)] = part.tensor
                start += len(part)
            self.data = rows

    def sample(self) -> StreamRows:
        chosen = np.random.default_rng(0).choice(self.size, min(self.size, SAMPLE_ROWS), replace=False)
        return self.read(np.sort(chosen))

    def training_data(self, memory: int) -> TrainingData:
        capacity = rows_that_fit(self.width, memory)

        def chunks(seed: int) -> Iterator[Chunk]:
            for epoch in itertools.count():
                yield from one_epoch(self.read, self.size, capacity=capacity, seed=seed, epoch=epoch)

        record = ReadRecord()
        if isinstance(self._given, Activations):
            record.texts.append(self._given.text_hashes())
        return TrainingData(self.origin, self.held_out, self.sample(), chunks, record)

    def _take(self, numbers: Numbers) -> StreamRows:
        return self.data.take(numbers) if isinstance(self.data, Activations) else self.data[numbers]


def held_out_rows(data: Activations | Tensor) -> Numbers:
    """The numbers of the rows that training sets aside: whole texts, unless all are too long for that."""
    quota, random = min(_MOST_HELD_OUT, max(2, len(data) // 20)), np.random.default_rng(0)
    if isinstance(data, Activations):
        ends, order = data.by_text()
        texts = random.choice(len(ends), min(len(ends), quota), replace=False)
        sizes = ends[texts] - np.where(texts > 0, ends[texts - 1], 0)
        texts, sizes = texts[sizes <= quota], sizes[sizes <= quota]
        taken = sizes.cumsum() - sizes < quota
        if sizes[taken].sum() >= max(2, quota // 2):
            spans = zip(ends[texts[taken]], sizes[taken], strict=True)
            numbers = np.concatenate([np.arange(end - size, end) for end, size in spans])
            return np.sort(numbers if order is None else order[numbers])
    return np.sort(random.choice(len(data), quota, replace=False))


_Parts = Iterator[tuple[int, Callable[[], Any]]]
"""Data that comes in one order: each part's size, and a call for its rows, which may run the model."""


def _sequential(
    parts: Callable[[ReadRecord | None], _Parts], repeatable: bool, held_out: Any, digest: str | None = None
) -> TrainingData:
    """The first part gives the held-out rows and the sample. Only the first pass is recorded."""
    record = ReadRecord()
    record.add(END if digest is None else mark_of_key(digest))

    def recorded() -> _Parts:
        yield from parts(record)
        if repeatable or record.expects_more:
            record.add(END)

    first_pass = recorded()
    _, first = next(first_pass, (0, None))
    if first is None:
        raise ValueError(
            "The training data gave no rows. If it is a generator that was used up, make it again."
        )
    table = _RandomAccess(first(), held_out)

    def checked(run: Callable[[], Any]) -> StreamRows:
        return _flat(run(), table.origin, table.width)

    def one_pass(rest: _Parts) -> Iterator[Chunk]:
        yield Chunk(table.size, partial(table.read, np.arange(table.size)))
        yield from (Chunk(size, partial(checked, run)) for size, run in rest)

    def chunks(seed: int) -> Iterator[Chunk]:
        yield from one_pass(first_pass)
        while repeatable:
            yield from one_pass(itertools.islice(parts(None), 1, None))

    return TrainingData(table.origin, table.held_out, table.sample(), chunks, record)


def _computed(live: Live, ranks: Ranks, record: ReadRecord | None) -> _Parts:
    """A stream's parts, which are known by their tokens."""
    for part in live.pending():
        if record:
            record.add(mark_of_key(part.key), sums_by_text(part.rows()))
        yield part.size, partial(part.run, ranks)


def _gathered(batches: Iterable[Any], memory: int, record: ReadRecord | None) -> _Parts:
    """The user's own batches, joined into parts of about `memory` bytes."""
    held: list[StreamRows] = []
    texts: list[pd.Series] = []
    origin, width = None, None

    def part() -> tuple[int, Callable[[], Any]]:
        rows = torch.cat(held)
        if record:
            record.add(mark_of_rows(rows), pd.concat(texts) if texts else None)
        held.clear()
        texts.clear()
        index = pd.DataFrame({"text": range(len(rows))})
        return len(rows), lambda: rows if origin is None else Activations(rows, origin, "tokens", index)

    size = n_texts = 0
    for batch in batches:
        if width is None and isinstance(batch, Activations):
            origin = batch.origin
        held.append(_flat(batch, origin, width).to("cpu", copy=True))  # The user may reuse a buffer.
        if record and isinstance(batch, Activations):  # Each batch numbers its texts anew.
            hashes = batch.text_hashes()
            texts.append(hashes.set_axis(range(n_texts, n_texts + len(hashes))))
            n_texts += len(hashes)
        width, size = held[-1].shape[1], size + len(held[-1])
        if size >= rows_that_fit(width, memory):
            size = 0
            yield part()
    if held:
        yield part()


def _flat(x: Any, origin: Origin | None, width: int | None) -> StreamRows:
    if isinstance(x, str) or len(getattr(x, "shape", ())) < 2:
        raise TypeError(
            f"{_WHAT} must come as tensors [n, d_model] or as Activations, but found {x!r:.60}. For texts, "
            "call capture or stream first."
        )
    width = x.shape[-1] if width is None else width
    rows = read_rows(x, origin, width, _WHAT).detach().reshape(-1, width).float()
    check_finite(rows, _WHAT)
    return rows
