import numpy as np
import pytest
import torch

import tiny
import tokmix_lens as tml
from planted import Linear, noise

ATOMS, X = noise(2000, 48), noise(1500, 48, seed=1) + 2
SCORE = (X - 2) @ (3 * ATOMS[10] - 3 * ATOMS[20])
Y = (SCORE + 10 * noise(1500, seed=2) > 0).long().numpy()


def fitted(y=Y, rows=slice(1000), k=10):
    return tml.TokenMixtureProbe(ATOMS, k, readable=False).fit(X[rows], y[rows])


@pytest.mark.parametrize("keep_mean", [True, False])
def test_knock_out_is_the_plain_formula_and_planted_tokens_matter_most(keep_mean):
    probe = fitted()
    top = tml.knock_out(probe, X[1000:], Y[1000:], 1, keep_mean=keep_mean, draws=99).set_index("label").loc[1]
    place = probe.token_ids_.tolist().index(10)
    removed = (X[1000:] - X[:1000].mean(dim=0) * keep_mean) @ ATOMS[10] * np.diff(probe.weights_[place])[0]
    assert top.tokens == ["#10"]
    assert top.accuracy == np.mean((probe.decision_function(X[1000:]) - removed.numpy() > 0) == Y[1000:])
    assert top.low > 0
    assert 0.03 < top.p < 0.35  # One of ten tokens is drawn by chance a tenth of the time.


def test_knock_out_refuses_the_fitted_rows_and_picks_find_mixtures_test_rows(plain, examples):
    with pytest.raises(ValueError, match="fitted on these rows"):
        tml.knock_out(fitted(), X[:1000], Y[:1000])
    probe = tml.find_mixture(plain, examples.text, examples.label, sites=[1])
    table = tml.knock_out(probe, tml.capture(plain, examples.text, 1), examples.label, draws=9)
    assert (table.accuracy + table["drop"]).tolist() == pytest.approx(
        [probe.report_.accuracy[0]] * len(table)
    )


def test_overlap_beside_chance():
    other = (X @ ATOMS[30] > (X @ ATOMS[30]).median()).numpy()
    probes = {"a": fitted(k=2), "again": fitted(rows=slice(1000, None), k=2), "b": fitted(other, k=1)}
    table = tml.token_overlap(probes)
    assert table.jaccard.tolist() == [1, 0, 0]
    assert table.chance[0] == pytest.approx(0.0005, rel=0.01)
    with pytest.raises(ValueError, match="seed of its own"):
        tml.token_overlap({name: tml.TokenMixtureProbe(ATOMS, solver="paper").fit(X, Y) for name in "ab"})


def test_neither_a_shared_start_nor_repeated_rows_pass_for_stability():
    labels = np.random.default_rng(0).permutation(Y[:100])
    recipe = tml.TokenMixtureProbe(ATOMS, 20, solver="paper").fit(X[:100], labels)
    assert tml.stability(recipe, X[:100], labels, draws=2).both.sum() < 3
    copies, labels = X[:100].repeat(6, 1) + 1e-4 * noise(600, 48), np.tile(labels, 6)
    assert (
        tml.stability(tml.TokenMixtureProbe(ATOMS).fit(copies, labels), copies, labels, draws=2).both.sum()
        < 1
    )


def test_fitted_rows_are_known_in_any_share_and_after_rounding():
    rows = X.bfloat16().float()
    probe = tml.TokenMixtureProbe(ATOMS).fit(rows[:400], Y[:400])
    assert probe.was_fitted_on(rows + 1e-4 * noise(1500, 48)).tolist() == [True] * 400 + [False] * 1100
    assert tml.knock_out(probe, rows, Y, 1, draws=5).n_test[0] == 1100


def test_planted_tokens_are_stable_and_those_of_shuffled_labels_are_not():
    table = tml.stability(fitted(k=4), X, Y, draws=5)
    assert table.frequency[:4].tolist() == pytest.approx([1, 1, 0.1, 0.1], abs=0.2)
    assert table.frequency.sum() == pytest.approx(4)
    shuffled = np.random.default_rng(0).permutation(Y)
    assert tml.stability(fitted(shuffled, k=4), X, shuffled, draws=5).both.sum() < 0.5 < 2 <= table.both.sum()


def test_alignment_with_a_planted_feature():
    decoder = torch.cat([noise(200, 48, seed=3), (ATOMS[10] - ATOMS[20])[None]])
    dictionary, probe = Linear(decoder, site=1), fitted()
    direction = probe.direction(1, site=1)
    cosines = torch.cosine_similarity(decoder, direction.vector[None]).sort(descending=True)
    assert tml.nearest_features(direction, dictionary).code.tolist() == cosines.indices[:10].tolist()
    table = tml.feature_alignment(probe, dictionary, X[:1000], Y[:1000], shuffles=19, draws=99)
    rows = table[table.direction == "1"]
    assert rows.value.tolist() == pytest.approx(
        [cosines.values[0].item(), cosines.values[:10].mean().item()] * 2
    )
    assert rows[rows.metric == "max cosine"].p.tolist() == [1 / 100, 1 / 20]
    assert (rows.nearest == 200).all()
    assert (tml.feature_alignment(direction, Linear(decoder[:200], site=1)).p > 0.01).all()
    with pytest.raises(ValueError, match="one site"):
        tml.nearest_features(direction, Linear(decoder, site=2))
    with pytest.raises(ValueError, match="needs the acts"):
        tml.feature_alignment(probe, dictionary)


def test_only_the_shuffled_null_sees_through_a_shared_subspace():
    basis = torch.linalg.qr(noise(48, 6, seed=5)).Q.T
    x, labels = noise(300, 6, seed=6) @ basis + 0.01 * X[:300], np.arange(300) % 2
    probe = tml.TokenMixtureProbe(ATOMS, 30).fit(x, labels)
    table = tml.feature_alignment(
        probe, Linear(noise(200, 6, seed=7) @ basis, site=1), x, labels, shuffles=19
    )
    z = table.groupby("null").z
    assert z.max()["shuffled labels"] < 3 < z.min()["isotropic"]


def test_a_dictionary_is_converted_to_the_directions_weights():
    conca = tiny.conca("final")
    moved = conca.vectors[5] / torch.tensor(conca.origin.gain)
    best = tml.nearest_features(tml.Direction(moved, "final", model=tiny.build("bridge-processed")), conca, 1)
    assert (best.code[0], best.cosine[0]) == (5, pytest.approx(1, abs=1e-4))
