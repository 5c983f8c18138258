"""A dictionary's reconstruction error, batch by batch."""

from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tokmix_lens.activations.rows import Activations
from tokmix_lens.core.checks import check_count, check_finite


def batches_for(dictionary: Any, x: Any, batch_size: int) -> Iterator[Float[Tensor, "n d_model"]]:
    """Rows in order, in the dictionary's coordinates and on its device."""
    check_count("batch_size", batch_size)
    for part in x.parts() if isinstance(x, Activations) else [x]:
        rows = dictionary.read(part).reshape(-1, dictionary.d_model)
        if not len(rows):
            raise ValueError("There are no rows to read. Pass at least one.")
        check_finite(rows, "The activations")
        yield from (batch.to(dictionary.decoder) for batch in rows.split(batch_size))


@torch.no_grad()
def row_errors(dictionary: Any, x: Any, batch_size: int) -> Float[Tensor, "2 n"]:
    """Each row's squared error, and its squared distance from the rows' mean, in `x`'s own units."""
    sums = [
        (rows.cpu().sum(dim=0, dtype=torch.float64), len(rows))
        for rows in batches_for(dictionary, x, max(batch_size, 4096))
    ]
    mean = (sum(total for total, _ in sums) / sum(n for _, n in sums)).to(dictionary.decoder)  # type: ignore[union-attr]
    origin, scale = getattr(x, "origin", dictionary.origin), torch.ones(())
    if dictionary.origin is not None and (conversion := dictionary.origin.conversion_from(origin)):
        scale = conversion[0]
    dictionary.refresh()
    found = []
    for rows in batches_for(dictionary, x, batch_size):
        both = torch.stack(
            [dictionary.on_rows(dictionary.reconstruct_rows, rows) - rows, rows - mean]
        ) / scale.to(rows)
        found.append((both if origin is None else origin.as_seen(both)).square().sum(dim=2).cpu())
    return torch.cat(found, dim=1).double()
