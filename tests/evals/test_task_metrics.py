from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

import tiny
import tokmix_lens as tml
from planted import Linear, noise, rotation, values
from tokmix_lens import evals

Y = torch.arange(200) % 2 == 1


def tasks(shift, count=8, shifted=False):
    """Task i moves dimension i; a shifted one moves it the other way in its test rows."""
    move = [shift * Y[:, None] * torch.eye(64)[i] for i in range(count)]
    return [
        evals.TaskRows(
            str(i),
            noise(200, 64, seed=i) + m,
            Y,
            noise(200, 64, seed=50 + i) + (-m if shifted else m),
            Y,
            shifted,
        )
        for i, m in enumerate(move)
    ]


def test_few_shot_learns_a_planted_task_and_is_at_chance_on_noise():
    found = values(evals.few_shot(Linear(torch.eye(64)), tasks(4)))
    assert list(found.index) == [f"auc_{n}_shot" for n in (4, 8, 16, 32, 128)]
    assert 0.7 < found["auc_4_shot"] < found["auc_16_shot"] < 0.99 < found["auc_128_shot"]
    for function in (evals.few_shot, evals.sparse_probing):
        assert (values(function(Linear(torch.eye(64)), tasks(0, 24))) - 0.5).abs().max() < 0.035
        assert (values(function(Linear(torch.zeros(9, 64)), tasks(4, 5))) == 0.5).all()


def test_a_rotation_costs_nothing_with_all_codes_and_much_with_one():
    aligned, rotated = Linear(torch.eye(64)), Linear(rotation(64))
    a, b = (evals.few_shot(d, tasks(3), shots=[16]).value[0] for d in (aligned, rotated))
    assert a == pytest.approx(b, abs=1e-3)
    a, b = (values(evals.sparse_probing(d, tasks(3))) for d in (aligned, rotated))
    assert a["auc_1_code"] == pytest.approx(0.983, abs=0.01)  # The normal CDF of 3 / sqrt(2).
    assert b["auc_1_code"] < 0.8 < b["auc_5_code"] < a["auc_5_code"]


def test_shifted_tasks_are_scored_on_their_own_test_rows():
    mixed = tasks(4, 2, shifted=True) + tasks(4, 3)
    assert evals.shifted(Linear(torch.eye(64)), mixed)[["value", "n"]].iloc[0].tolist() == pytest.approx(
        [0, 400], abs=0.02
    )
    assert (
        evals.sparse_probing(Linear(torch.eye(64)), mixed, detail=True).item.tolist() == ["0", "1", "2"] * 2
    )
    with pytest.raises(ValueError, match="None of these tasks is shifted"):
        evals.shifted(Linear(torch.eye(64)), tasks(4))


def test_one_task_gets_an_interval_over_its_test_rows():
    row = evals.sparse_probing(Linear(torch.eye(64)), tasks(1, 1), ks=[1]).iloc[0]
    assert row.n == 200
    assert row.value == pytest.approx(roc_auc_score(Y, tasks(1, 1)[0].test[:, 0]))
    assert 0.1 < row.high - row.low < 0.14


def test_tsne_keeps_planted_classes_apart():
    layout = evals.tsne(Linear(torch.eye(64)), tasks(20, 1)[0])
    assert layout.attrs == {"kind": "tsne"}
    points = torch.tensor(layout[["x", "y"]].to_numpy())
    assert (Y[torch.cdist(points, points).fill_diagonal_(1e9).argmin(dim=1)] == Y).all()


def test_a_long_text_keeps_its_end_and_equal_ends_do_not_leak(plain):
    texts = [f"{start} and then, long after that, number {i}" for i in range(40) for start in ("One", "Two")]
    table = pd.DataFrame({"text": texts, "label": [i // 2 % 2 for i in range(80)]})
    with pytest.warns(UserWarning, match="40 of 80 texts were joined"):
        (task,) = evals.capture_tasks(plain, table, site=1, max_length=6)
    ends = [[0, *tml.tokenize(plain, text).ids[0, -5:].tolist()] for text in texts]
    assert (
        torch.cdist(task.train.tensor.double(), tml.capture(plain, ends, 1).tensor.double()).amin(dim=1).max()
        < 1e-3
    )
    assert torch.cdist(task.train.tensor, task.test.tensor).min() > 0.01
    assert len(task.test) == len(task.train) == 40
    with pytest.raises(TypeError, match="capture_tasks"):
        evals.few_shot(tiny.conca(), table)


def test_one_tasks_interval_allows_for_its_groups_and_its_draws():
    groups, covered = torch.arange(200) // 10, []
    for seed in range(20):
        train, test = (
            noise(20, 8, seed=s)[groups] + 0.1 * noise(200, 8, seed=s + 200) for s in (seed, seed + 99)
        )
        task = evals.TaskRows("a", train, groups % 2 == 1, test, groups % 2 == 1, False, groups.numpy())
        row = evals.sparse_probing(Linear(torch.eye(8)), task, ks=1).iloc[0]
        covered.append(row.low < 0.5 < row.high)
    assert sum(covered) >= 17
    rows = pd.concat(
        evals.few_shot(Linear(torch.eye(64)), tasks(3, 1), shots=4, seed=seed) for seed in range(20)
    )
    assert rows.eval("low < value.mean() < high").sum() >= 17


@pytest.mark.parametrize("count", [1, 2, 6])
def test_intervals_keep_to_the_range_and_detail_has_a_row_for_each_task(count):
    given, dictionary = [tasks(9, 1)[0], *tasks(0.3, count)[1:]], Linear(torch.eye(64))
    for function in (partial(evals.few_shot, shots=[4, 8]), evals.sparse_probing):
        table, each = function(dictionary, given), function(dictionary, given, detail=True)
        assert table.eval("0 <= low <= value <= high <= 1 and low < high").all()
        assert each.item.tolist() == [task.name for task in given] * 2
        assert each.value.between(0, 1).all()
        assert each.groupby("metric", sort=False).value.mean().tolist() == pytest.approx(table.value.tolist())


@pytest.mark.parametrize("shifts", [(0, 0), (0.5, 2), (3.5,), (3, 3, 3)])
def test_few_tasks_get_a_narrow_interval_that_covers_their_mean(shifts):
    y, rows = Y[:60], []
    for seed in range(100):
        given = [
            evals.TaskRows(
                str(i), y[:, None].float(), y, noise(60, 1, seed=9 * seed + i) + shift * y[:, None], y
            )
            for i, shift in enumerate(shifts)
        ]
        rows.append(evals.sparse_probing(Linear(torch.eye(1)), given, ks=1))
    table, truth = pd.concat(rows), norm.cdf(np.array(shifts) / 2**0.5).mean()
    assert ((table.low <= truth) & (truth <= table.high)).sum() >= 91
    assert (table.high - table.low).mean() < 0.25
