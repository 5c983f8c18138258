"""Open whatever `save` wrote."""

import os
from typing import Any

from tokmix_lens.steering.direction import Direction


def load(path: str | os.PathLike[str], *, model: Any = None) -> Direction:
    """Read a saved object. `model` is attached, and refused if the object does not belong to it."""
    return Direction.load(path, model=model)
