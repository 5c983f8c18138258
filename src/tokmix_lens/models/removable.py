"""The shape of everything that we put on a model."""

from typing import Any, Self


class Removable:
    """Something that `remove()` takes off a model, as does the end of its `with` block."""

    def remove(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.remove()
