import numpy as np
import pytest
from scipy.stats import binomtest

from tokmix_lens.stats.intervals import (
    POSITIVE,
    SHARE,
    balanced_interval,
    lead_interval,
    p_value,
    ratio_interval,
    retained_interval,
    share_interval,
)


@pytest.mark.parametrize("right", [0, 17, 40])
def test_independent_rows_get_wilsons_interval_and_copies_add_nothing(right):
    hits, wanted = np.arange(40) < right, binomtest(right, 40).proportion_ci(method="wilson")
    assert share_interval(hits)[1:] == pytest.approx(wanted)
    assert share_interval(hits.repeat(5), np.arange(40).repeat(5))[1:] == pytest.approx(wanted, abs=0.01)


def test_a_p_value_claims_no_more_than_its_draws():
    assert p_value(99.0, np.arange(19.0)) == 1 / 20
    assert p_value(0.0, np.zeros(19)) == 1


def coverage(interval, truth, within, draws=400):
    """How often `interval(random)` holds the truth. It must always hold its value, and keep to its range."""
    random = np.random.default_rng(0)
    value, low, high = np.array([interval(random)[:3] for _ in range(draws)]).T
    assert ((within[0] <= low) & (low <= value) & (value <= high) & (high <= within[1])).all()
    return np.mean((low <= truth) & (truth <= high))


@pytest.mark.parametrize("n", [2, 5, 25])
def test_the_mean_of_bounded_scores_is_covered(n):
    def of(draw, within):
        return lambda random: ratio_interval(draw(random), np.ones(n), within)

    assert coverage(of(lambda random: random.beta(9, 1, n), SHARE), 0.9, SHARE) > 0.93
    assert coverage(of(lambda random: 1.0 * (random.random(n) < 0.95), SHARE), 0.95, SHARE) > 0.93
    assert coverage(of(lambda random: random.exponential(size=n), POSITIVE), 1, POSITIVE) > 0.92


@pytest.mark.parametrize(
    ("sizes", "recalls", "copies"),
    [
        ((98, 2), (0.97, 0.03), 1),
        ((20, 20), (0.95, 0.9), 1),
        ((6,) * 10, (0.1,) * 10, 1),
        ((15, 15), (0.5, 0.5), 4),
    ],
)
def test_balanced_accuracy_is_covered(sizes, recalls, copies):
    class_ids = np.repeat(range(len(sizes)), sizes)

    def interval(random):
        hits = random.random(len(class_ids)) < np.array(recalls)[class_ids]
        return balanced_interval(
            *(np.repeat(v, copies) for v in (hits, class_ids, np.arange(len(class_ids))))
        )

    assert coverage(interval, np.mean(recalls), SHARE) > 0.92


def test_balanced_accuracy_counts_a_unit_of_two_classes_once():
    def interval(random):
        return balanced_interval((random.random(30) < 0.7).repeat(2), np.arange(60) % 2, np.arange(60) // 2)

    assert coverage(interval, 0.7, SHARE) > 0.92


@pytest.mark.parametrize(("a", "b"), [(0.99, 0.95), (0.97, 0.1), (0.7, 0.7)])
def test_one_classifier_against_another_is_covered_when_they_seldom_or_mostly_disagree(a, b):
    def hits(random):
        hard = random.random(30)
        return 1.0 * (hard < a), 1.0 * (hard < b), np.arange(30)

    assert coverage(lambda random: lead_interval(*hits(random)), a - b, (-1, 1)) > 0.92
    assert (
        coverage(lambda random: retained_interval(*(h := hits(random))[1::-1], h[2]), b / a, POSITIVE) > 0.92
    )


def test_a_few_equal_scores_give_no_certainty():
    few, many = (ratio_interval(np.full(n, 0.25), np.ones(n), (-1, 1)) for n in (2, 40))
    assert few[1] < 0 < many[1]
