"""What a run has read of its data, so that it goes on only with the same data."""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tokmix_lens.activations.text_hashes import Hashes, add_up

Mark = Float[Tensor, "8"]
"""A few numbers that tell one part of the data from another."""
END = torch.zeros(8)
"""The mark that follows the last part."""


class ReadRecord:
    """A mark for each part that has been read, in order, and the texts that those parts held."""

    def __init__(self) -> None:
        self.marks: list[Mark] = []
        self.texts: list[pd.Series] = []
        self._expected, self._refusal = torch.zeros(0, len(END)), ""

    def add(self, mark: Mark, texts: pd.Series | None = None) -> None:
        """Note the next part, and refuse it if the run that is being resumed had another there."""
        self.marks.append(mark)
        self._check(len(self.marks) - 1)
        if texts is not None:
            self.texts.append(texts)

    def expect(self, marks: Float[Tensor, "parts 8"], refusal: str) -> None:
        """From now on, raise `refusal` for a part that is not the one that had this mark."""
        self._expected, self._refusal = marks.cpu(), refusal
        for number in range(len(self.marks)):
            self._check(number)

    @property
    def expects_more(self) -> bool:
        """Whether the run that is being resumed had read further."""
        return len(self.marks) < len(self._expected)

    def stacked(self) -> Float[Tensor, "parts 8"]:
        """The marks, with those of a resumed run that have not come again yet."""
        return torch.cat([*(mark[None] for mark in self.marks), self._expected[len(self.marks) :]])

    def hashes(self) -> Hashes:
        """Of the texts that have been read."""
        return np.unique(add_up(self.texts))

    def _check(self, number: int) -> None:
        if number < len(self._expected):
            mark, wanted = self.marks[number], self._expected[number]
            if (mark - wanted).norm() > 0.05 * wanted.norm():
                raise ValueError(self._refusal)


def mark_of_key(key: str) -> Mark:
    """For a part that is known by a hash, in hexadecimal."""
    return torch.tensor(list(bytes.fromhex(key)[: len(END)])) - 127.5


def mark_of_rows(rows: Float[Tensor, "n d_model"]) -> Mark:
    """For a part that is known only by its rows, which a live model rounds a little differently each time."""
    weights = torch.from_numpy(np.random.default_rng(len(rows)).standard_normal((len(END), len(rows))))
    sums = rows[:, :: max(1, rows.shape[1] // 8)].sum(dim=1)
    return (weights - weights.mean(dim=1, keepdim=True)).float() @ sums
