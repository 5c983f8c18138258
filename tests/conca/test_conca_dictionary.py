import copy

import pytest
import torch

import tiny
import tokmix_lens as tml
from benchmarks.conca import formula as conca_formula
from tiny import assert_close, assert_same_weights, settings, trained
from tokmix_lens.activations.training_data import as_training_data
from tokmix_lens.conca.config import NORMS, SURROGATES
from tokmix_lens.conca.training_state import Run
from tokmix_lens.core import saving

ROWS = torch.randn(400, 8, generator=torch.Generator().manual_seed(0)) * 5 + 30


@pytest.fixture(params=tiny.VARIANTS)
def conca(request):
    return trained(ROWS, tiny.variant(request.param, lr=0.02))


@pytest.mark.parametrize("norm", NORMS)
def test_the_folded_dictionary_gives_the_trained_codes(norm):
    config, training = tiny.surrogate(norm=norm, average=False, dropout=0, lr=0.05), as_training_data(ROWS)
    run = Run(config, training, torch.device("cpu"))
    for _ in range(9):
        run.measure(ROWS[:128])
        run.update()
    z = conca_formula.codes(run.weights, run.standardiser(training.sample), config, kept=1)
    assert_close(run.dictionary().encode(training.sample), z)
    assert_close(
        run.dictionary().decode(z),
        (z @ run.weights.decoder + run.weights.offset) * run.standardiser.scale + run.standardiser.centre,
    )


def test_a_rows_codes_depend_on_neither_batch_nor_mode(conca):
    z = conca.encode(ROWS)
    conca.train()
    assert_close(conca.encode(ROWS[7]), z[7])
    assert_close(conca.encode(ROWS.view(20, 20, 8).numpy()), z.view(20, 20, -1))
    assert_close(conca.encode(ROWS, codes=[99, 3]), z[:, [99, 3]])
    with torch.autocast("cpu"):
        assert torch.equal(conca.encode(ROWS), z)


def test_the_collapsed_reconstruction_follows_the_weights(conca):
    for edit in (lambda: None, lambda: conca.gain.mul_(1.1), lambda: conca.decoder.data.neg_(), conca.double):
        edit()
        assert_close(conca(ROWS), conca.decode(conca.encode(ROWS)), 1e-3)
    conca.requires_grad_()
    fast, plain = (
        torch.autograd.grad(y.square().sum(), list(conca.parameters()))
        for y in (conca(ROWS), conca.decode(conca.encode(ROWS)))
    )
    torch.testing.assert_close(fast, plain)


def test_levels_are_quantiles_of_the_codes(conca):
    z = conca.encode(as_training_data(ROWS).sample)
    assert ((z < conca.level("off")).float().mean(dim=0) - 0.5).abs().max() < 0.01
    assert ((z < conca.level("on")).float().mean(dim=0) - 0.99).abs().max() < 0.01
    assert_close(torch.tensor(conca.quantiles[1.0].to_numpy()), z.amax(dim=0))


def test_pitfall_24_predicting_the_mean_explains_nothing():
    rows = 1000 + torch.randn(500, 8, generator=torch.Generator().manual_seed(1))
    conca = trained(rows, settings(steps=60, lr=0.01))
    assert conca.evaluate(rows)["fvu"] < 0.05
    conca.decoder.zero_()
    conca.offset.copy_(rows.mean(dim=0))
    assert conca.evaluate(rows, batch_size=7)["fvu"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("kind", tiny.VARIANTS)
def test_pitfall_25_the_error_is_the_same_at_any_batch_size(kind):
    conca = trained(ROWS, tiny.variant(kind, width=4 if kind == "default" else 128))  # A wide one is exact.
    wanted = (conca.decode(conca.encode(ROWS)) - ROWS).square().sum(dim=1).mean().item()
    for batch_size in (1, 7, 400):
        found = conca.evaluate(ROWS, batch_size=batch_size)
        assert found == pytest.approx(
            {"mse": wanted, "fvu": wanted / ROWS.var(0, correction=0).sum().item()}, rel=1e-3
        )


@pytest.mark.parametrize("surrogate", SURROGATES)
@pytest.mark.parametrize("norm", NORMS)
def test_pitfall_10_every_variant_loads_as_itself(norm, surrogate, tmp_path):
    conca = tiny.conca(kind=norm, surrogate=surrogate, groups=8, steps=2)
    loaded = tml.load(conca.save(tmp_path))
    assert_same_weights(loaded, conca)
    assert (loaded.config, loaded.origin, loaded.training) == (conca.config, conca.origin, False)
    assert loaded.history.equals(conca.history)
    assert loaded.history.attrs == conca.history.attrs == {"kind": "training"}
    assert torch.equal(copy.deepcopy(loaded).encode(tiny.token_rows()), conca.encode(tiny.token_rows()))


def test_pitfall_10_an_unknown_variant_or_another_model_is_refused(plain, tmp_path):
    saved = tiny.conca(kind="layer").to_saved()
    assert tml.load(saving.write(tmp_path, saved), model=plain).site == 1
    with pytest.raises(ValueError, match="another model"):
        tml.load(tmp_path, model=tiny.build("transformers", seed=1))
    saved.fields["config"]["norm"] = "rms"
    with pytest.raises(ValueError, match=r"variant that is not known.*'rms'"):
        tml.load(saving.write(tmp_path, saved))
