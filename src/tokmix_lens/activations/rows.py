"""Activations in memory."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tokmix_lens.core.origin import Origin
from tokmix_lens.core.site import Site


@dataclass(frozen=True, eq=False, repr=False)
class Activations:
    """Rows of the residual stream at one site, in input order, in float32 on the CPU.

    Indexing selects rows and keeps the origin, so scikit-learn can split one like an array.
    """

    tensor: Float[Tensor, "n d_model"]
    origin: Origin
    pool: str
    rows: pd.DataFrame
    """What each row is: the number of its `text` and, for `pool="tokens"`, its `position` in it."""
    n_truncated: int = 0
    """How many texts were cut to fit."""

    @property
    def site(self) -> Site:
        assert self.origin.site is not None
        return self.origin.site

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, key: Any) -> "Activations":
        if isinstance(key, tuple):
            if len(key) != 2 or key[1] is not Ellipsis:
                raise IndexError("Activations are indexed by row alone. Index .tensor to select columns.")
            key = key[0]
        chosen = np.atleast_1d(np.arange(len(self))[key.numpy() if isinstance(key, Tensor) else key])
        return replace(self, tensor=self.tensor[chosen], rows=self.rows.iloc[chosen].reset_index(drop=True))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.tensor.numpy(), dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Activations({self.origin.model}, site={self.site!r}, pool={self.pool!r}, shape={self.shape})"


def read_rows(
    x: Activations | Float[Tensor, "*batch d_model"] | np.ndarray,
    origin: Origin | None,
    width: int,
    what: str,
) -> Float[Tensor, "*batch d_model"]:
    """`x` as a tensor in `origin`'s coordinates. Activations from elsewhere are refused."""
    if isinstance(x, Activations):
        rows = x.tensor
        if origin is not None:
            x.origin.check_place(origin, what, "Capture them there, or pass .tensor to use them anyway.")
            if conversion := origin.conversion_from(x.origin):
                rows = rows * conversion[0] + conversion[1]
    elif isinstance(x, dict):
        raise TypeError(f"{what} must be from one site, but are a dict of {len(x)} sites. Pick one of them.")
    elif not isinstance(x, Tensor) and np.asarray(x).dtype.kind not in "fiub":
        raise TypeError(
            f"{what} must be numbers, but are {np.asarray(x).dtype}. For texts, call capture first."
        )
    else:
        rows = x if isinstance(x, Tensor) else torch.tensor(np.ascontiguousarray(x))
    if rows.ndim == 0 or rows.shape[-1] != width:
        raise ValueError(
            f"{what} must have width {width} on their last axis, but have shape {tuple(rows.shape)}."
        )
    return rows.to(torch.promote_types(rows.dtype, torch.float32))
