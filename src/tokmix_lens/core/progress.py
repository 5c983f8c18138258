"""The one progress bar."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def progress_bar(
    items: Iterable[Any] | None, label: str, show: bool, *, total: int | None = None, done: int = 0
) -> Any:
    """A bar over `items`, or one to `update`. It appears after a second, in a terminal or a notebook."""
    watched = sys.stderr is not None and (sys.stderr.isatty() or "kernel" in type(sys.stderr).__module__)
    large = (total or 0) >= 10_000
    hidden = not (show and watched)
    return tqdm(items, label, total, leave=False, initial=done, unit_scale=large, delay=1, disable=hidden)
