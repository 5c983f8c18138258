"""One number for each text, by which a dictionary knows the texts that it was trained on.

A text's hash is the sum of a hash of each token with its position. So it can be added up from rows in any
order, and a text that was cut for training is found among the running sums of the whole one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Int

Hashes = Int[np.ndarray, "n"]


def sums_by_text(rows: pd.DataFrame) -> pd.Series:
    """These rows' part of each of their texts' hashes, by the text's number."""
    if "token_id" not in rows:
        return pd.Series([], dtype=np.int64)
    rows = rows[rows["position"] > 0]
    terms = _terms(rows["token_id"].to_numpy(), rows["position"].to_numpy())
    return pd.Series(terms).groupby(rows["text"].to_numpy()).sum()


class WholeTexts:
    """The hashes of the texts that some rows were picked from. They are computed when first needed."""

    def __init__(self, sums: Callable[[], Iterable[pd.Series]]) -> None:
        self._sums = sums
        self._hashes: pd.Series | None = None

    def of(self, texts: pd.Series) -> pd.Series:
        """Those of the texts with these numbers."""
        if self._hashes is None:
            self._hashes = pd.concat(self._sums()).groupby(level=0).sum()
        return self._hashes[self._hashes.index.isin(texts)]


def sums_in_parts(describe: Callable[[np.ndarray], pd.DataFrame], n: int) -> Iterator[pd.Series]:
    """`sums_by_text` of `n` rows, a few million at a time."""
    for start in range(0, n, 2**22):
        yield sums_by_text(describe(np.arange(start, min(start + 2**22, n))))


def text_hashes(parts: Iterable[pd.Series]) -> Hashes:
    """The distinct hashes of texts whose rows came in several parts."""
    parts = list(parts)
    return np.unique(pd.concat(parts).groupby(level=0).sum()) if parts else np.empty(0, np.int64)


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
