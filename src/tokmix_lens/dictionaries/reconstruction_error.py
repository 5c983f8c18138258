"""A dictionary's reconstruction error, batch by batch."""

from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tokmix_lens.activations.live import Live
from tokmix_lens.activations.outsized_rows import is_outsized, usual_norm
from tokmix_lens.activations.rows import Activations, RowsLike, StreamRows
from tokmix_lens.activations.training_data import SAMPLE_ROWS
from tokmix_lens.core.checks import check_count, check_finite
from tokmix_lens.dictionaries.autoencoder import Autoencoder


def batches_for(dictionary: Autoencoder, x: RowsLike, batch_size: int) -> Iterator[StreamRows]:
    """Rows in order, in the dictionary's coordinates and on its device."""
    check_count("batch_size", batch_size)
    for part in x.parts() if isinstance(x, Activations) else [x]:
        rows = dictionary.read(part).reshape(-1, dictionary.d_model)
        if not len(rows):
            raise ValueError("There are no rows to read. Pass at least one.")
        check_finite(rows, "The activations")
        yield from (batch.to(dictionary.decoder) for batch in rows.split(batch_size))


def outsized_among(dictionary: Autoencoder, x: RowsLike) -> Bool[Tensor, "n"]:
    """Which rows of `x` are outsized."""
    norms = torch.cat([rows.norm(dim=1).cpu() for rows in batches_for(dictionary, x, 4096)])
    return is_outsized(norms, usual_norm(norms, dictionary.origin or getattr(x, "origin", None)))


def with_flags(
    batches: Iterator[StreamRows], flags: Bool[Tensor, "all"]
) -> Iterator[tuple[StreamRows, Bool[Tensor, "n"]]]:
    """Each batch, with its part of a flag for every row."""
    for rows in batches:
        yield rows, flags[: len(rows)].to(rows.device)
        flags = flags[len(rows) :]


def sample_for(dictionary: Autoencoder, x: RowsLike | Live) -> StreamRows:
    """Rows for statistics, in the dictionary's coordinates: all, or 16,384 drawn from all over `x`."""
    x = next(x.parts()) if isinstance(x, Live) else x
    x = x if isinstance(x, Activations) else dictionary.read(x).reshape(-1, dictionary.d_model)
    if len(x) > SAMPLE_ROWS:
        x = x[np.sort(np.random.default_rng(0).choice(len(x), SAMPLE_ROWS, replace=False))]
    return torch.cat(list(batches_for(dictionary, x, SAMPLE_ROWS)))


@torch.no_grad()
def row_errors(
    dictionary: Autoencoder, x: RowsLike, batch_size: int
) -> tuple[Float[Tensor, "2 m"], Bool[Tensor, "n"]]:
    """Each ordinary row's squared error and squared distance from their mean, in `x`'s own units.

    Also which of all the rows are outsized, and so left out.
    """
    outsized = outsized_among(dictionary, x)

    def ordinary(size: int) -> Iterator[StreamRows]:
        for rows, left_out in with_flags(batches_for(dictionary, x, size), outsized):
            if not left_out.all():
                yield rows[~left_out] if left_out.any() else rows

    total = torch.stack([rows.cpu().sum(dim=0, dtype=torch.float64) for rows in ordinary(4096)]).sum(dim=0)
    mean = (total / (~outsized).sum()).to(dictionary.decoder)
    origin, conversion = getattr(x, "origin", dictionary.origin), dictionary.conversion_for(x)
    dictionary.refresh()
    found = []
    for rows in ordinary(batch_size):
        both = torch.stack([dictionary.on_rows(dictionary.reconstruct_rows, rows) - rows, rows - mean])
        both = conversion.differences_back(both) if conversion else both
        found.append((both if origin is None else origin.as_seen(both)).square().sum(dim=2).cpu())
    return torch.cat(found, dim=1).double(), outsized
