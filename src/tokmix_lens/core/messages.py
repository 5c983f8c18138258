"""Pieces of error messages. Nothing here imports torch."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from itertools import islice
from typing import Any


def _as_keyword(name: str, value: Any) -> str:
    return f"{name}={'' if value is None else repr(value)}"


ARGUMENT_WORDING: ContextVar[Callable[[str, Any], str]] = ContextVar("wording", default=_as_keyword)
"""How the interface in use writes an argument and its value. The command line sets its own."""


def argument(name: str, value: Any = None) -> str:
    """An argument as the user would type it: `max_length=` or `overwrite=True` in Python."""
    return ARGUMENT_WORDING.get()(name, value)


def listing(items: Iterable[Any], most: int = 8) -> str:
    """The first few items."""
    shown = [repr(item) for item in islice(items, most + 1)]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")


def size_text(n_bytes: int) -> str:
    """A size in MB or GB."""
    return f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e6:.1f} MB"
