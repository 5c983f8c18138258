"""Recognise rows that come from the same text, though batching has rounded them differently."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from torch import Tensor

from tokmix_lens.core.origin import Origin

_COLUMNS = 16


class Marks:
    """A few columns of some rows, in units of their spread."""

    def __init__(self, rows: Float[Tensor, "n d_model"], origin: Origin | None) -> None:
        self._origin, self._scale = origin, 1.0
        self._near = 0.1 if origin is not None and origin.dtype.endswith("16") else 0.005
        marks = self._of(rows)
        self._scale = np.sqrt(marks.var(axis=0).sum()) or 1.0
        self._marks = marks / self._scale

    def hold(self, rows: Float[Tensor, "m d_model"]) -> Bool[np.ndarray, "m"]:
        """Which of these rows are among the marked ones."""
        return self.find(rows) >= 0

    def find(self, rows: Float[Tensor, "m d_model"]) -> Int[np.ndarray, "m"]:
        """For each of these rows, the number of a marked one that it repeats, or -1."""
        distinct, first = np.unique(self._marks, axis=0, return_index=True)
        _, nearest = KDTree(distinct).query(self._of(rows), distance_upper_bound=self._near)
        return np.append(first, -1)[nearest]

    def numbers(self) -> Int[np.ndarray, "n"]:
        """A number for each row, which its repeats share."""
        distinct, back = np.unique(self._marks, axis=0, return_inverse=True)
        pairs: Any = KDTree(distinct).query_pairs(self._near, output_type="ndarray")
        links = coo_array((np.ones(len(pairs)), pairs.T), shape=(len(distinct),) * 2)
        return connected_components(links, directed=False)[1][back.ravel()]

    def _of(self, rows: Float[Tensor, "n d_model"]) -> Float[np.ndarray, "n columns"]:
        marks = rows.detach()[:, :: max(1, rows.shape[1] // _COLUMNS)].double().cpu()
        return (self._origin.as_seen(marks) if self._origin else marks).numpy() / self._scale
