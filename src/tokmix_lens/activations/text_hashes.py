"""One number for each text, by which a dictionary knows the texts that it was trained on.

A text's hash is the sum of a hash of each token with its position. So it can be added up from rows in any
order, and a text that was cut for training is found among the running sums of the whole one.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Int

Hashes = Int[np.ndarray, "n"]
_ROWS_AT_ONCE = 2**22


def sums_by_text(rows: pd.DataFrame) -> pd.Series:
    """These rows' part of each of their texts' hashes, by the text's number."""
    if "token_id" not in rows:
        return pd.Series([], dtype=np.int64)
    rows = rows[rows["position"] > 0]
    terms = _terms(rows["token_id"].to_numpy(), rows["position"].to_numpy())
    return pd.Series(terms).groupby(rows["text"].to_numpy()).sum()


def add_up(parts: Sequence[pd.Series]) -> pd.Series:
    """Each text's hash, from the sums of rows that came in several parts."""
    return pd.concat(parts).groupby(level=0).sum() if parts else pd.Series([], dtype=np.int64)


class WholeTexts:
    """The texts of `n` rows, of which `describe` gives any part of `.rows`."""

    def __init__(self, describe: Callable[[np.ndarray], pd.DataFrame], n: int) -> None:
        self._describe, self._n = describe, n
        self._hashes: pd.Series | None = None  # nnsight can't send a cached_property's lock to a server.

    def hashes(self) -> pd.Series:
        """By the text's number."""
        if self._hashes is None:
            starts = range(0, self._n, _ROWS_AT_ONCE)
            parts = (np.arange(start, min(start + _ROWS_AT_ONCE, self._n)) for start in starts)
            self._hashes = add_up([sums_by_text(self._describe(numbers)) for numbers in parts])
        return self._hashes


def known_tokens(rows: Sequence[Sequence[int]], known: Hashes) -> Int[np.ndarray, "texts"]:
    """For each row of token ids, how many after the first make up a known text; 0 if none do."""
    sums = [_terms(np.array(row[1:], np.int64), np.arange(1, len(row))).cumsum() for row in rows]
    found = np.split(np.isin(np.concatenate(sums), known), np.cumsum(list(map(len, sums)))[:-1])
    return np.array([np.flatnonzero(hits).max(initial=-1) + 1 for hits in found])


def _terms(ids: Int[np.ndarray, "n"], positions: Int[np.ndarray, "n"]) -> Hashes:
    """SplitMix64's scrambling. Saved hashes depend on it, so it never changes."""
    x = (positions.astype(np.uint64) << np.uint64(32)) + ids.astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x.view(np.int64)
