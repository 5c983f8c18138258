"""Argument checks that the public functions share."""

from collections.abc import Iterable, Sequence
from itertools import islice
from numbers import Integral
from typing import Any

import psutil
import torch
from jaxtyping import Float
from torch import Tensor


def is_integer(value: Any) -> bool:
    """Whether this is a Python or numpy integer. `True` is not one."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_count(name: str, value: Any) -> int:
    """Return `value` if it is a whole number of at least 1."""
    if not is_integer(value) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, but is {value!r}.")
    return int(value)


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    """Refuse a `value` that is not among `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}.")


def listing(items: Iterable[Any], most: int = 8) -> str:
    """The first few items, for a message."""
    shown = [repr(item) for item in islice(items, most + 1)]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")


def check_finite(rows: Float[Tensor, "n d_model"], what: str) -> None:
    """Refuse NaN and infinity, naming the rows that hold them."""
    if torch.isfinite(rows.sum()):  # One cheap pass settles the usual case.
        return
    bad = (~torch.isfinite(rows)).any(dim=1).nonzero().flatten().tolist()
    if bad:
        raise ValueError(
            f"{what} must be finite, but {len(bad)} of {len(rows)} rows hold NaN or infinity "
            f"(rows {listing(bad)}). If the model runs in float16, load it in bfloat16 or float32."
        )


def size_text(n_bytes: int) -> str:
    """A size for a message."""
    return f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e6:.1f} MB"


def check_memory(needed: int, what: str, remedy: str, device: torch.device | None = None) -> None:
    """Refuse a job that can't fit in the memory that is free: the machine's, or that of a GPU `device`."""
    if needed <= 2**28:
        return
    free = psutil.virtual_memory().available
    if device is not None and device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    if needed > free:
        raise MemoryError(
            f"{what} needs {size_text(needed)} of memory, and {size_text(free)} is free. {remedy}"
        )
