import copy
import dataclasses

import pytest
import torch
from torch.nn.functional import normalize

import tiny
import tokmix_lens as tml
from planted import noise
from tokmix_lens.conca import config as settings
from tokmix_lens.conca.objective import Weights, share_of
from tokmix_lens.conca.posterior_objective import Posterior
from tokmix_lens.conca.training_state import OBJECTIVES
from tokmix_lens.core.torchrun import ALONE

SMALL = {"width": 96, "batch_size": 256, "steps": 20, "warmup": 5}


@pytest.mark.parametrize("penalty_rows", [None, 300])
def test_the_step_is_autograds(penalty_rows, monkeypatch):
    monkeypatch.setattr("tokmix_lens.conca.posterior_objective._ENTRIES_AT_ONCE", {"cpu": 1})
    config, rows = (
        tml.ConCAConfig(width=40, batch_size=600, penalty_rows=penalty_rows),
        (noise(600, 9) * noise(9) + 1).double(),
    )
    objective = Posterior(config, 9)
    weights = Weights(*(weight.double() for weight in objective.initial_weights(rows.float())))
    before, out = weights.encoder.clone(), Weights(*map(torch.zeros_like, weights))
    found = objective.gradients(weights, share_of(rows, config, ALONE, 0), out, half=False)[1]

    encoder, x = before[:, :-1].clone().requires_grad_(), rows - rows.mean(dim=0)
    z = (
        3
        * normalize(x[:penalty_rows], dim=1)
        @ encoder.T
        / ((x @ encoder.T).var(dim=0, correction=0) + 0.5 * encoder.square().sum(dim=1)).sqrt()
    )
    wanted = -(3 * z).logsumexp(dim=1).mean() / 3
    wanted.backward()
    tiny.assert_close(found, wanted.detach(), 1e-9)
    tiny.assert_close(out.encoder[:, :-1], encoder.grad, 1e-9)
    assert torch.equal(weights.encoder, before)


def test_training_finds_planted_concepts_that_its_start_lacks():
    concepts = noise(48, 32, seed=1)
    on = (torch.rand(20000, 48, generator=torch.Generator().manual_seed(2)) < 0.05).float()
    rows = on @ concepts + 0.5 * noise(20000, 32, seed=3)
    trained = tiny.trained(rows, tml.ConCAConfig(**SMALL | {"steps": 400, "lr": 0.02}))

    def recovered(dictionary):
        return torch.corrcoef(torch.cat([on, dictionary.encode(rows)], dim=1).T)[:48, 48:].amax(dim=1).mean()

    assert recovered(trained) > max(map(recovered, tml.controls(rows, 96).values())) + 0.1
    assert trained.evaluate(rows)["fvu"] < 1e-8
    assert trained.encode(rows).std(dim=0).tolist() == pytest.approx([0.25] * 96, rel=0.05)


def test_a_narrow_dictionary_gets_the_least_squares_decoder():
    rows = noise(4000, 12) * torch.linspace(0.5, 3, 12) + 7
    conca = tiny.trained(rows, tml.ConCAConfig(**SMALL | {"width": 4}))
    z = torch.nn.functional.pad(conca.encode(rows), (0, 1), value=1.0)
    least = (z @ torch.linalg.lstsq(z, rows).solution - rows).square().sum(dim=1).mean().item()
    assert conca.evaluate(rows)["mse"] == pytest.approx(least, rel=0.01)


@pytest.mark.parametrize("site", [1, "final"])
def test_it_resumes_exactly_and_its_verbs_work_on_every_host(model, site, tmp_path):
    rows, config = tiny.token_rows(site), tml.ConCAConfig(**SMALL)
    tiny.trained(rows, dataclasses.replace(config, steps=7), to=tmp_path)
    tiny.trained(rows, config, to=tmp_path)
    conca = tml.load(tmp_path, model=model)
    tiny.assert_same_weights(conca, tiny.trained(rows, config))
    tiny.assert_close(tiny.log_probs(model, hooks=[conca.splice()]), tiny.log_probs(model), 1e-3)
    clamped = conca.encode(tml.capture(model, tiny.TEXTS, site, hooks=[conca.clamp(5, 0.7)]))[:, 5]
    assert clamped.tolist() == pytest.approx([0.7] * 3, abs=1e-3)
    tiny.assert_close(tml.from_sae_lens(tml.to_sae_lens(conca)).encode(rows), conca.encode(rows), 1e-3)


def test_only_objective_chooses_the_objective_and_the_signatures_defaults_are_in_force():
    default = tml.ConCAConfig()
    assert default.objective == "posterior"
    assert copy.deepcopy(tml.ConCAConfig(width=8)) == dataclasses.replace(default, width=8)
    for field in dataclasses.fields(default):
        assert getattr(default, field.name) == field.default
        assert tml.ConCAConfig(**{field.name: field.default}) == default
    for config in (
        tml.ConCAConfig(objective="surrogate"),
        dataclasses.replace(default, objective="surrogate"),
        tml.ConCAConfig.paper(),
    ):
        assert (config.objective, config.norm, config.surrogate) == ("surrogate", "layer", "softplus")


@pytest.mark.parametrize(
    "setting", [{"norm": "layer"}, {"norm": "batch"}, {"alpha": 1e-4}, {"tied": False}, {"step": "plain"}]
)
def test_a_setting_of_the_other_objective_is_refused(setting):
    with pytest.raises(ValueError, match=f"no choice of {next(iter(setting))}.*objective='surrogate'"):
        tml.ConCAConfig(**setting)
    with pytest.raises(ValueError, match="no choice of spread"):
        tml.ConCAConfig(objective="surrogate", spread=1, **setting)


def test_another_objective_needs_only_a_class_and_its_settings(monkeypatch, tmp_path):
    class Frozen(Posterior):
        def rates(self):
            return {}

    monkeypatch.setitem(OBJECTIVES, "frozen", Frozen)
    monkeypatch.setitem(settings._OWN_SETTINGS, "frozen", ())
    rows, config = noise(999, 8), tml.ConCAConfig(objective="frozen", **SMALL)
    tiny.trained(rows, config, to=tmp_path)
    conca = tml.load(tmp_path)
    assert conca.config == config
    assert "objective='frozen'" in repr(conca)
    tiny.assert_close(conca.encoder, tml.controls(rows, 96)["untrained-data"].encoder)
    with pytest.raises(ValueError, match=r"no choice of norm.*objective='surrogate'"):
        tml.ConCAConfig(objective="frozen", norm="layer")
