import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from scipy.stats import rankdata
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import tiny
import tokmix_lens as tml
from planted import Linear, noise, rotation, values
from tokmix_lens import evals


def concepts(shift, n=60, count=6, width=64):
    """Concept i moves dimension i."""
    return [
        evals.ConceptRows(
            str(i),
            0.1 * noise(n, width, seed=i),
            0.1 * noise(n, width, seed=50 + i) + shift * torch.eye(width)[i],
        )
        for i in range(count)
    ]


def test_mpc_finds_planted_codes_and_not_their_rotation():
    found = evals.mpc(Linear(torch.eye(64)), concepts(1), detail=True).query(
        "~metric.str.endswith('shuffled')"
    )
    assert (found.value > 0.97).all()
    assert found.code.tolist() == [*range(6)] * 2
    assert values(evals.mpc(Linear(rotation(64)), concepts(1)))[:2].max() < 0.92
    flipped = Linear(-torch.eye(64))
    assert (
        values(evals.mpc(flipped, concepts(1)))[:2].min()
        > 0.97
        > 0.4
        > values(evals.mpc(flipped, concepts(1), absolute=False))[:2].max()
    )


def test_on_shuffled_words_pair_auc_is_at_chance_and_mpc_is_not(plain):
    conca, pairs = tiny.conca(), tml.read_pairs()
    orders = (np.random.default_rng(seed).permutation(np.r_[pairs.source, pairs.target]) for seed in range(3))
    real, *noises = (
        evals.capture_pairs(plain, table, like=conca)
        for table in (pairs, *(pairs.assign(source=words[::2], target=words[1::2]) for words in orders))
    )
    shuffled, on_noise = noises[0], evals.pair_auc(conca, [c for each in noises for c in each]).iloc[0]
    assert 0.46 < on_noise.low < 0.5 < on_noise.high < 0.54
    beside, wanted = (evals.mpc(conca, given, splits=2).set_index("metric") for given in (real, shuffled))
    assert wanted.low["mpc_held_out"] > 0.2
    for metric in ("mpc", "mpc_held_out"):
        assert beside.value[f"{metric}_shuffled"] == pytest.approx(wanted.value[metric], abs=0.06)


def test_pair_auc_finds_planted_codes_with_their_sign_and_not_their_rotation():
    signs = torch.tensor([1.0, -1] * 32)
    found = evals.pair_auc(Linear(torch.diag(signs)), concepts(0.3), detail=True)
    assert (found.code.tolist(), found.sign.tolist()) == ([*range(6)], [1, -1] * 3)
    assert found.value.mean() == pytest.approx(0.983, abs=0.015)  # The normal CDF of 3 / sqrt(2).
    assert evals.pair_auc(Linear(rotation(64)), concepts(0.3)).value[0] < 0.8
    assert evals.pair_auc(Linear(torch.zeros(9, 64)), concepts(0.3)).value[0] == 0.5


def test_pair_auc_is_the_held_out_auc_of_the_best_code():
    dictionary, (concept,) = Linear(noise(20, 64), transform=torch.relu), concepts(0.3, count=1)
    ((train, test),) = concept.splits(0.5, 1, np.random.default_rng([0, 0]))
    z, y = dictionary.encode(torch.cat(concept[1:3])), np.arange(120) >= 60
    fitted, scored = (
        np.array([roc_auc_score(y[rows], code) for code in z[rows].T]) - 0.5
        for rows in (np.r_[train, train + 60], np.r_[test, test + 60])
    )
    best = np.abs(fitted).argmax()
    wanted = 0.5 + np.sign(fitted[best]) * scored[best]
    assert evals.pair_auc(dictionary, [concept], splits=1).value[0] == pytest.approx(wanted)


def test_pair_auc_ignores_each_codes_scale_and_offset():
    weight, scales = noise(200, 64), (2 * noise(200, seed=1)).exp()
    a, b = (
        evals.pair_auc(Linear(weight, transform=transform), concepts(0.5, n=8), detail=True)
        for transform in (lambda z: z, lambda z: (z + 3) * scales)
    )
    pd.testing.assert_frame_equal(a, b)


def test_words_that_differ_in_case_or_only_in_what_is_cut_stay_on_one_side(plain):
    words = tml.read_pairs().source[:48].tolist()
    for one, other, limit in (("{}", "{}!", None), ("So {} and more", "Then came {} and more", 4)):
        source = [one.format(w) for w in words[:16]] + [other.format(w).capitalize() for w in words[:16]]
        pairs = pd.DataFrame({"concept": "a", "source": source, "target": words[16:]})
        (concept,) = evals.capture_pairs(plain, pairs, site=1, max_length=limit)
        assert concept.groups[:16].tolist() == concept.groups[16:].tolist()


def test_without_bos_no_scored_row_is_a_first_position(model):
    words = [text for i in range(300, 700) if (text := tiny.tokenizer().decode(i)).strip().isalpha()][:40]
    like = tml.capture(model, tiny.TEXTS, 1, bos=False)
    first = tml.capture(model, words, like=like).tensor
    pairs = pd.DataFrame({"concept": "a", "source": words[:20], "target": words[20:]})
    (concept,) = evals.capture_pairs(model, pairs, like=like)
    (task,) = evals.capture_tasks(model, pd.DataFrame({"text": words, "label": [0, 1] * 20}), like=like)
    for rows in (concept.source, concept.target, task.train, task.test):
        assert torch.cdist(rows.tensor, first).min() > 0.1
    assert not evals.capture_tasks(model, like=like, n_train=8, n_test=8)[0].test.tokenisation["bos"]


def test_pairs_and_tasks_obey_the_hooks_that_they_are_given_and_no_other(plain):
    hook, pairs = tiny.direction(plain).steer(8), tml.read_pairs()[:8]

    def rows(**options):
        task = evals.capture_tasks(plain, site=1, n_train=8, n_test=8, **options)[0]
        return evals.capture_pairs(plain, pairs, site=1, **options)[0].source.tensor, task.test.tensor

    clean, steered = rows(), rows(hooks=[hook])
    with tml.hooked(plain, hook):
        tiny.assert_close(rows(), clean)
        tiny.assert_close(rows(hooks=[hook]), steered)
    for a, b in zip(clean, steered, strict=True):
        tiny.assert_differs(a, b)


def test_mpc_is_algorithm_1(plain):
    conca, pairs = tiny.conca(), tml.read_pairs().groupby("concept").head(9)[:45]
    correlations = []
    for _, rows in pairs.groupby("concept", sort=False):
        acts = tml.capture(plain, [*rows.source, *rows.target], 1)
        x = (acts.tensor - acts.tensor.mean(dim=1, keepdim=True)).double()
        logits = LogisticRegression(C=1e-4, tol=1e-10).fit(x, [0] * 9 + [1] * 9).decision_function(x)
        correlations.append(np.abs(np.corrcoef(logits, conca.encode(acts).exp().T)[0, 1:]))
    wanted = np.array(correlations)[linear_sum_assignment(correlations, maximize=True)].mean()
    for batch_tokens in (1, 4096):
        captured = evals.capture_pairs(plain, pairs, like=conca, batch_tokens=batch_tokens)
        assert values(evals.mpc(conca, captured))["mpc"] == pytest.approx(wanted, abs=1e-4)


def test_huge_and_dead_codes_and_repeated_pairs_do_no_harm():
    weight = torch.eye(64) * torch.tensor([1e4, 0] * 32)[:, None]
    assert evals.mpc(Linear(weight), concepts(1), detail=True).value.between(-1, 1).all()
    once = concepts(0.1)
    twice = [
        evals.ConceptRows(c.name, c.source.repeat(2, 1), c.target.repeat(2, 1), np.arange(120) >= 60)
        for c in once
    ]
    held_out = [values(evals.mpc(Linear(torch.eye(64)), given))["mpc_held_out"] for given in (once, twice)]
    assert held_out[0] == pytest.approx(held_out[1], abs=1e-5)


@pytest.mark.parametrize(("groups", "transform"), [(1, lambda z: z), (4, lambda z: z), (1, torch.relu)])
def test_rank_fraction_is_algorithm_2(groups, transform):
    dictionary, (concept,) = Linear(noise(84, 64), transform=transform), concepts(1, n=9, count=1)
    dictionary.n_groups, shares = groups, []
    for a, b in zip(*(dictionary.encode(rows).reshape(9 * groups, -1) for rows in concept[1:3]), strict=True):
        top = (a - b).abs().topk(8 // groups).indices.numpy()
        change = np.abs(rankdata(a) - rankdata(b))[top] / len(a)
        shares += [np.mean(change > threshold) for threshold in (0.1, 0.2, 0.3, 0.4, 0.5)]
    assert evals.rank_fraction(dictionary, [concept], k=8).value[0] == pytest.approx(np.mean(shares))


def test_rank_fraction_is_zero_for_a_common_shift_and_near_one_for_unrelated_rows():
    same = [evals.ConceptRows("a", noise(9, 512), noise(9, 512) + 3)]
    unrelated = [evals.ConceptRows("a", noise(9, 512), noise(9, 512, seed=1))]
    assert evals.rank_fraction(Linear(torch.eye(512)), same).value[0] < 0.001
    assert evals.rank_fraction(Linear(torch.eye(512)), unrelated).value[0] > 0.99


def test_sufficiency_beside_its_control():
    clear, none = (values(evals.sufficiency(concepts(shift))) for shift in (5, 0))
    assert evals.sufficiency(concepts(5), detail=True).attrs == {"kind": "sufficiency"}
    assert (clear["entropy_bits"] < 0.1, clear["accuracy"]) == (True, 1)
    assert min(none["entropy_bits"], clear["entropy_bits_shuffled"]) > 0.9
    assert [none["accuracy"], clear["accuracy_shuffled"]] == pytest.approx([0.5, 0.5], abs=0.12)


def test_diversity_finds_the_few_tokens_that_complete_the_space():
    atoms = noise(3000, 12)
    atoms[10:, 10:] = 0
    flat = tml.Unembedding(atoms[10:], torch.arange(2990))
    last = (
        evals.diversity(tml.Unembedding(atoms, torch.arange(3000)))
        .query("index == 11")
        .set_index("selection")
        .value
    )
    assert last["pivoted"] > 0.1 > 1e-6 > last["random"]
    assert evals.diversity(flat).query("index == 10").value.max() < 1e-6
    assert evals.diversity(flat).attrs == {"kind": "diversity"}


def test_alignment_finds_planted_partners_and_nothing_in_noise():
    order, rows = torch.randperm(16, generator=torch.Generator().manual_seed(0)), noise(2000, 16)
    own = Linear(torch.eye(16) * (torch.arange(16) != 3)[:, None])
    table = evals.align(own, Linear(-2 * torch.eye(16)[order]), rows)
    assert table.match.isna().tolist() == [i == 3 for i in range(16)]
    found = table.dropna()
    assert found.match.tolist() == order.argsort()[found.code.to_numpy().copy()].tolist()
    np.testing.assert_allclose(found[["correlation", "cosine"]], -1, atol=1e-5)
    unrelated = Linear(noise(3000, 16), transform=lambda z: torch.sin(300 * z))
    assert evals.align(own, unrelated, rows, codes=range(4, 16)).correlation.abs().mean() < 0.05


def test_only_the_linear_mpc_ignores_the_scale_of_codes():
    small, large = (Linear(scale * torch.eye(64)) for scale in (0.1, 20))
    assert evals.mpc(small, concepts(1)).value[0] > evals.mpc(large, concepts(1)).value[0] + 0.2
    a, b = (values(evals.mpc(d, concepts(1), exponentiate=False))["mpc_linear"] for d in (small, large))
    assert a == pytest.approx(b, abs=1e-5)


def test_pairs_that_share_a_word_stay_on_one_side(plain):
    words = tml.read_pairs().source[:44].tolist()
    onto_four = pd.DataFrame({"concept": "a", "source": words[:40], "target": words[40:] * 10})
    crossed = pd.DataFrame([("b", s, t) for s in words[:5] for t in words[5:10]], columns=onto_four.columns)
    captured = evals.capture_pairs(plain, pd.concat([onto_four, crossed]), site=1)
    for train, test in captured[0].splits(0.5, 5, np.random.default_rng(0)):
        assert (len(train), len(test)) == (20, 20)
        assert not {*onto_four.target[train]} & {*onto_four.target[test]}
    with pytest.warns(UserWarning, match="'b' share so many words"):
        assert evals.mpc(tiny.conca(), captured).n.tolist() == [2, 1] * 2
    with pytest.warns(UserWarning, match="'b' share so many words"):
        assert evals.pair_auc(tiny.conca(), captured, detail=True).item.tolist() == ["a"]
