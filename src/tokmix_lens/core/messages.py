"""Pieces of error messages. Nothing here imports torch."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any


def as_keyword(name: str, value: Any) -> str:
    """An argument as Python has it: `max_length=` or `overwrite=True`."""
    return f"{name}={'' if value is None else repr(value)}"


WORDINGS: list[Callable[[str, Any], str]] = [as_keyword]
"""The last is in force. A command adds its own while it runs."""


def argument(name: str, value: Any = None) -> str:
    """An argument as the user would type it."""
    return WORDINGS[-1](name, value)


def listing(items: Iterable[Any], most: int = 8) -> str:
    """The first few items."""
    shown = [repr(item) for item in islice(items, most + 1)]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")


def size_text(n_bytes: int) -> str:
    """A size in MB or GB."""
    return f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e6:.1f} MB"
