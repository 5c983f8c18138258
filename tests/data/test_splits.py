import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokmix_lens.data.splits import split_rows

CLASSES = np.array(["no", "yes"])


@given(st.integers(0, 10**6))
def test_neither_groups_nor_repeated_texts_cross_the_split(seed):
    random = np.random.default_rng(seed)
    numbers, groups = random.integers(400, size=200), random.integers(300, size=200)
    texts = [f"Text  {n}" if i % 2 else f"text {n} " for i, n in enumerate(numbers)]
    parts = pd.Series(split_rows(texts, CLASSES, numbers % 2, groups, seed))
    assert parts.groupby(numbers).nunique().max() == parts.groupby(groups).nunique().max() == 1
    assert (parts == "test").mean() == pytest.approx(0.2, abs=0.08)


def test_a_class_too_small_to_split_is_named():
    with pytest.raises(ValueError, match="'yes' has 2"):
        split_rows(list("abcdefghij"), CLASSES, np.array([0] * 8 + [1] * 2), None, 0)
