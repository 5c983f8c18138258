"""Find texts that share most of their words, by hashing, so that no two texts are ever compared."""

from array import array
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Int

Links = tuple[Int[np.ndarray, "links"], Int[np.ndarray, "links"]]
"""Texts' numbers, and for each the family that it is in. A text can be in several."""

_BASE = 0x9E3779B97F4A7C15
_MOST_WORDS_ADDED = 8
_FEWEST_WORDS_KEPT = 3
_FEWEST_WORDS_BESIDE_ONE = 6
_RUN = 3
_FEWEST_RUNS_SHARED = 8


class Words:
    """Texts whose words are parted by spaces, with a hash for any stretch of words."""

    def __init__(self, texts: Sequence[str]) -> None:
        hashes, ends = array("q"), [0]
        for text in texts:
            hashes.extend(map(hash, text.split()))
            ends.append(len(hashes))
        self._start, self._end = np.array(ends[:-1], int), np.array(ends[1:], int)
        # A polynomial hash modulo 2**64: a stretch's is a difference of two sums, moved back to power 0.
        powers = np.full(len(hashes) + 1, _BASE, np.uint64).cumprod()
        self._inverse_powers = np.full(len(hashes) + 1, pow(_BASE, -1, 2**64), np.uint64).cumprod()
        self._sums = np.zeros(len(hashes) + 1, np.uint64)
        np.cumsum(np.array(hashes, np.int64).view(np.uint64) * powers[:-1], out=self._sums[1:])

    def with_ends_added(self) -> Links:
        """Families of a text and of those that have a few more words before or after it."""
        whole = pd.Series(self._hash(self._start, self._end)).drop_duplicates()
        known, lengths = pd.Index(whole), self._end - self._start
        longer, shorter = [], []
        for added in range(1, _MOST_WORDS_ADDED + 1):
            rows = np.flatnonzero(lengths - added >= max(added, _FEWEST_WORDS_KEPT))
            for before in range(added + 1):
                inner = self._hash(self._start[rows] + before, self._end[rows] - (added - before))
                found = known.get_indexer(inner)
                longer.append(rows[found >= 0])
                shorter.append(whole.index.to_numpy()[found[found >= 0]])
        return np.concatenate(longer + shorter), np.concatenate(shorter + shorter)

    def but_for_a_word(self) -> Links:
        """Families of texts that are equal once each loses at most one word, as after a typo or a prefix."""
        lengths = self._end - self._start
        owner = np.repeat(np.arange(len(lengths)), lengths)
        dropped = np.flatnonzero(lengths[owner] > _FEWEST_WORDS_BESIDE_ONE)
        owner, start, end = owner[dropped], self._start[owner[dropped]], self._end[owner[dropped]]
        after = (self._sums[end] - self._sums[dropped + 1]) * self._inverse_powers[start + 1]
        keys = np.append(self._hash(start, dropped) + after, self._hash(self._start, self._end))
        shared = pd.Series(keys).duplicated(keep=False).to_numpy()
        return np.append(owner, np.arange(len(lengths)))[shared], pd.factorize(keys[shared])[0]

    def mostly_shared(self, among: Int[np.ndarray, "m"]) -> Links:
        """Families that share many runs of three words with no other text, and differ in half as many.

        Runs that more texts have than are in the family belong to a template, and count for nothing.
        """
        counts = np.maximum(self._end[among] - self._start[among] - _RUN + 1, 0)
        owner = np.repeat(among, counts)
        first = np.arange(len(owner)) + np.repeat(self._start[among] - counts.cumsum() + counts, counts)
        run = pd.factorize(self._hash(first, first + _RUN))[0]
        size = len(self._start) + 1
        run, owner = np.divmod(_distinct(run * size + owner), size)
        holders = np.bincount(run)
        # Runs that exactly the same texts hold get the same sum of those texts' random marks.
        marks, sums = np.random.default_rng(0).integers(2**63, size=size), np.zeros(len(holders), np.int64)
        np.add.at(sums, run, marks[owner])
        family = pd.factorize(sums)[0]
        shared = np.bincount(family)[family]
        wanted = (holders > 1) & (shared >= _FEWEST_RUNS_SHARED) & ~pd.Series(family).duplicated().to_numpy()
        by_rarity = np.sort(owner * size + holders[run])
        run, owner = run[wanted[run]], owner[wanted[run]]
        as_rare = np.searchsorted(by_rarity, owner * size + holders[run], "right")
        differing = as_rare - np.searchsorted(by_rarity, owner * size) - shared[run]
        alike = 2 * differing <= shared[run]
        return owner[alike], family[run[alike]]

    def _hash(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return (self._sums[end] - self._sums[start]) * self._inverse_powers[start]


def _distinct(values: np.ndarray) -> np.ndarray:
    values.sort()
    return values[np.diff(values, prepend=-1) > 0]
