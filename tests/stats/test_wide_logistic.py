import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import roc_auc_score

from planted import noise
from tokmix_lens.evals.item_scores import ratio_interval
from tokmix_lens.evals.task_metrics import auc_by_row
from tokmix_lens.stats import wide_logistic


def problem(n, width, seed):
    y = torch.arange(n + 30) % 2 == 1
    x = noise(n + 30, width, seed=seed).double() + y[:, None] / width**0.25 + 5
    return x[:n], y[:n], x[n:]


@given(
    n=st.integers(4, 60),
    width=st.integers(1, 200),
    c=st.sampled_from([1e-4, 0.1, 1, 100]),
    seed=st.integers(0, 99),
)
def test_the_fit_in_the_span_is_scikit_learns(n, width, c, seed):
    x, y, new = problem(n, width, seed)
    own, other = wide_logistic.kernels(x, new)
    wanted = LogisticRegression(C=c, solver="newton-cholesky", tol=1e-12).fit(x, y).decision_function(new)
    np.testing.assert_allclose(
        wide_logistic.fit(own, y, c).logits(other), wanted, atol=0.01 * np.abs(wanted).max()
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("n", [4, 8, 32])
def test_cross_validation_is_scikit_learns(n):
    problems = [problem(n, 100, seed) for seed in range(3)]
    own, other = map(
        torch.stack, zip(*(wide_logistic.kernels(x, new) for x, _, new in problems), strict=True)
    )
    for found, (x, y, new) in zip(
        wide_logistic.cross_validated(own, problems[0][1]).logits(other), problems, strict=True
    ):
        peer = LogisticRegressionCV(
            cv=min(5, n // 2), scoring="accuracy", solver="newton-cholesky", tol=1e-10
        ).fit(x, y)
        np.testing.assert_allclose(found, peer.decision_function(new), atol=0.01 * found.abs().max().item())


@pytest.mark.parametrize("scale", [0, 1e-6, 1, 1e4])
def test_repeated_rows_with_both_labels_at_any_scale(scale):
    x, y = noise(6, 500).repeat(4, 1) * scale, torch.arange(24) >= 12
    own, other = wide_logistic.kernels(x, x)
    assert wide_logistic.cross_validated(own[None], y).logits(other).abs().max() < 0.1


@given(st.lists(st.integers(0, 5), min_size=6, max_size=40))
def test_the_auc_counts_ties_as_half(scores):
    y = np.arange(len(scores)) % 3 == 0
    assert auc_by_row(np.array(scores, float), y).mean() == pytest.approx(roc_auc_score(y, scores))


def test_intervals_cover_the_truth_95_times_in_100():
    random, y, covered = np.random.default_rng(0), np.arange(90) < 30, []
    for _ in range(600):
        sizes = random.integers(1, 50, 40).astype(float)
        ratio = ratio_interval(sizes * random.normal(2, 1, 40), sizes)
        auc = ratio_interval(auc_by_row(random.normal(size=90) + y, y), np.ones(90))
        covered.append([ratio[1] < 2 < ratio[2], auc[1] < stats.norm.cdf(2**-0.5) < auc[2]])
    np.testing.assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.025)
