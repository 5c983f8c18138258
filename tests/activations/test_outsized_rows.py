"""A few very long rows must not decide a scale, a covariance or an error."""

import pytest
import torch
from torch.nn.functional import cosine_similarity

import tiny
import tokmix_lens as tml
from planted import noise, values
from tiny import assert_close

CLEAN = noise(4000, 16) * torch.linspace(0.5, 2, 16)
SPIKED = CLEAN.clone()
SPIKED[::50] += 20 * noise(16, seed=1)
ORDINARY = SPIKED[torch.arange(4000) % 50 > 0]


def sae_on(rows):
    return tml.train_sae(rows, width=32, steps=10, batch_size=128, k=4, site=1, progress=False)


@pytest.mark.parametrize("train", [lambda rows: tiny.trained(rows, tiny.settings(width=8)), sae_on])
def test_errors_leave_outsized_rows_out_and_count_them(train):
    dictionary = train(SPIKED)
    wanted = dictionary.evaluate(ORDINARY)
    assert list(wanted) == ["mse", "fvu"]
    for batch_size in (1, 4096):
        found = dictionary.evaluate(SPIKED[:500], batch_size=batch_size)
        assert found == pytest.approx(dictionary.evaluate(ORDINARY[:490]) | {"outsized_rows": 0.02}, rel=1e-4)
    table = values(tml.evals.reconstruction(dictionary, SPIKED))
    assert (table["fvu"], table["outsized_rows"]) == pytest.approx((wanted["fvu"], 0.02), rel=1e-4)
    assert dictionary.history.fvu.iloc[-1] == pytest.approx(wanted["fvu"], rel=0.2)


@pytest.mark.parametrize("kind", tiny.VARIANTS)
def test_levels_and_vectors_are_those_of_the_ordinary_rows(kind):
    conca = tiny.trained(SPIKED, tiny.variant(kind))
    found = conca.level("on"), conca.vectors
    conca.measure_levels(ORDINARY)
    assert (found[0] - conca.level("on")).abs().max() < 0.2 * conca.encode(ORDINARY).std(dim=0).max()
    assert cosine_similarity(found[1], conca.vectors).min() > 0.99


def test_the_default_dictionary_and_the_controls_are_scaled_by_the_ordinary_rows():
    assert tiny.trained(SPIKED).encode(ORDINARY).std(dim=0).tolist() == pytest.approx([0.25] * 128, rel=0.03)
    made, clean = tml.controls(SPIKED, 64), tml.controls(CLEAN, 64)
    assert made["neurons"].encode(ORDINARY).square().mean() == pytest.approx(1, abs=0.03)
    assert_close(made["pca"].encode(ORDINARY).std(dim=0), clean["pca"].encode(CLEAN).std(dim=0), 0.03)


def test_an_saes_on_level_and_two_dictionaries_correlation_ignore_them():
    sae = sae_on(SPIKED)
    sae.measure_levels(SPIKED)
    highest = sae.encode(ORDINARY).amax(dim=0)
    assert_close(sae.level("on")[highest > 0], highest[highest > 0])
    a, b = (tml.controls(CLEAN, 4, seed=seed)["untrained-data"] for seed in (0, 1))
    found, wanted = (tml.evals.align(a, b, rows).correlation for rows in (SPIKED, CLEAN))
    assert found.tolist() == pytest.approx(wanted.tolist(), abs=0.05)


def test_a_mixture_is_fitted_on_the_ordinary_rows_unless_length_is_the_concept():
    head, kept = noise(200, 16, seed=5), torch.arange(4000) % 50 > 0
    labels = (CLEAN @ head[7] + 4 * noise(4000, seed=6) > 0).numpy()
    found, wanted = (
        tml.TokenMixtureProbe(head, 3).fit(*data) for data in ((SPIKED, labels), (ORDINARY, labels[kept]))
    )
    assert (found.n_outsized_, wanted.n_outsized_, found.ridge_) == (80, 0, wanted.ridge_)
    assert found.decision_function(CLEAN) == pytest.approx(wanted.decision_function(CLEAN), abs=1e-3)
    by_length = tml.TokenMixtureProbe(head, 3).fit(SPIKED, kept.numpy())
    assert (by_length.n_outsized_, by_length.score(SPIKED, kept.numpy())) == (0, 1)


def test_they_are_found_also_where_they_are_the_majority():
    acts, conca = tiny.token_rows(), tiny.conca(width=24)
    most = torch.arange(len(acts)) % 5 < 3
    spiked = tml.Activations(acts.tensor * (1 + 19 * most[:, None]), acts.origin, "tokens", acts.rows)
    wanted = conca.evaluate(acts[~most]) | {"outsized_rows": 0.6}
    assert conca.evaluate(spiked) == pytest.approx(wanted, rel=1e-3)
    assert list(conca.evaluate(spiked[most])) == ["mse", "fvu"]


def test_top_contexts_of_dense_codes_are_not_the_outsized_rows(plain):
    acts = tiny.token_rows()
    rows = acts.tensor.clone()
    rows[::50] *= 20
    spiked = tml.Activations(rows, acts.origin, "tokens", acts.rows)
    table = tiny.conca().top_contexts(spiked, plain, k=3)
    assert len(table) == 3 * 128
    assert table.merge(acts.rows[::50], on=["text", "position"]).empty
