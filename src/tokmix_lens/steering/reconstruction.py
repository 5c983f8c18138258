"""A dictionary's reconstruction error, gathered batch by batch."""

from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tokmix_lens.core.checks import check_count, check_finite


def batches_for(dictionary: Any, x: Any, batch_size: int) -> Iterator[Float[Tensor, "n d_model"]]:
    """Rows in order, in the dictionary's coordinates and on its device."""
    check_count("batch_size", batch_size)
    for part in x.parts() if hasattr(x, "parts") else [x]:
        rows = dictionary.read(part).reshape(-1, dictionary.d_model)
        check_finite(rows, "The activations")
        yield from (batch.to(dictionary.decoder) for batch in rows.split(batch_size))


@torch.no_grad()
def reconstruction_error(dictionary: Any, x: Any, batch_size: int) -> dict[str, float]:
    """`mse` and `fvu`, as `Dictionary.evaluate` describes them."""
    origin = dictionary.origin or getattr(x, "origin", None)
    n, error, squares, first = 0, 0.0, 0.0, None
    total = torch.zeros(dictionary.d_model, dtype=torch.float64)
    dictionary.refresh()
    for rows in batches_for(dictionary, x, batch_size):
        with torch.autocast(rows.device.type, enabled=False):
            residual = dictionary.reconstruct_rows(rows) - rows
        first = rows[:1] if first is None else first
        spread = rows - first  # Sums about zero would lose the variance of rows with a large mean.
        if origin is not None:
            residual, spread = origin.as_seen(residual), origin.as_seen(spread)
        n, total = n + len(rows), total + spread.sum(dim=0).cpu()
        error, squares = error + residual.square().sum().item(), squares + spread.square().sum().item()
    if not n:
        raise ValueError("There are no rows to evaluate. Pass at least one.")
    variance = squares - total.square().sum().item() / n
    return {"mse": error / n, "fvu": error / variance if variance > 0 else float("nan")}
