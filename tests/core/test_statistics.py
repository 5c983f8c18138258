import numpy as np
import pytest
from scipy.stats import binomtest

from tokmix_lens.core.statistics import p_value, share_interval


@pytest.mark.parametrize("right", [0, 17, 40])
def test_independent_rows_get_wilsons_interval_and_copies_add_nothing(right):
    hits, wanted = np.arange(40) < right, binomtest(right, 40).proportion_ci(method="wilson")
    assert share_interval(hits)[1:] == pytest.approx(wanted)
    assert share_interval(hits.repeat(5), np.arange(40).repeat(5))[1:] == pytest.approx(wanted, abs=0.01)


def test_a_p_value_claims_no_more_than_its_draws():
    assert p_value(99.0, np.arange(19.0)) == 1 / 20
    assert p_value(0.0, np.zeros(19)) == 1
