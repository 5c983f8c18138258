"""Activations that are computed as they are needed, and never stored."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from tokmix_lens.activations.rows import Activations
from tokmix_lens.core.origin import Origin
from tokmix_lens.core.torchrun import ALONE, Ranks


class Pending(NamedTuple):
    """Rows that the model has not computed yet. The ranks that are passed to `run` share the work."""

    size: int
    run: Callable[[Ranks], Activations]
    key: str
    """A hash of their tokens, which tells these rows from others without running the model."""
    rows: Callable[[], pd.DataFrame]
    """What each row is, as in `Activations.rows`."""


@dataclass(frozen=True, eq=False, repr=False)
class Live:
    """What `stream` returns. Iterating runs the model, and gives the corpus as a series of `Activations`."""

    origin: Origin
    pending: Callable[[], Iterator[Pending]]
    repeatable: bool
    """Whether the corpus can be read more than once."""
    digest: Callable[[], str | None]
    """A hash of the corpus, if it is a file or a list."""

    def parts(self) -> Iterator[Activations]:
        """All rows in order, in pieces that each fit in memory."""
        return (part.run(ALONE) for part in self.pending())

    __iter__ = parts

    def __repr__(self) -> str:
        return f"Live({self.origin.model}, site={self.origin.site!r})"
