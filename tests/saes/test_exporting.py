import importlib

import pytest
import sae_lens
import torch

import lens_saes
import tiny
import tokmix_lens as tml
from tiny import assert_close

LENS = ["bridge", *["hooked"] * tiny.LENS_3]


@pytest.mark.parametrize("norm", tiny.VARIANTS)
def test_conca_saves_loads_and_folds_in_sae_lens_with_the_same_outputs(norm, tmp_path):
    conca, x = tiny.conca(kind=norm), tiny.token_rows().tensor[:24].view(4, 6, -1)
    tml.to_sae_lens(conca).save_model(tmp_path)
    sae = sae_lens.SAE.load_from_disk(tmp_path)
    assert sae.training
    assert_close(sae.encode(x), conca.encode(x))
    assert_close(sae(x[:1]), conca(x)[:1])
    back = tml.from_sae_lens(tmp_path)
    tiny.assert_same_weights(back, conca)
    assert (back.origin, back.config) == (conca.origin, conca.config)

    sae.fold_W_dec_norm()
    assert_close(sae.W_dec.norm(dim=1), torch.ones(128))
    assert_close(sae(x), conca(x))
    assert_close(tml.from_sae_lens(sae).level("on"), conca.level("on") * conca.decoder.norm(dim=1))
    sae.fold_activation_norm_scaling_factor(3.0)
    assert_close(sae(x / 3) * 3, conca(x))
    mean, whiten = torch.linspace(-1, 1, 32), torch.eye(32) * 2
    sae.fold_activation_whitening(mean, whiten, whiten.inverse())
    assert_close((sae(x / 6 + mean) - mean) * 6, conca(x), 1e-3)
    assert_close(tml.to_sae_lens(conca)(x), conca(x))


@pytest.mark.parametrize("site", ["embed", 1, "final"])
@pytest.mark.parametrize("host", LENS)
def test_conca_splices_and_passes_run_evals_in_sae_lens(host, site, plain):
    conca, model, ids = (
        tiny.conca(site, kind="batch"),
        lens_saes.lens_model(host),
        torch.tensor([[0, 5, 6, 7]]),
    )
    sae = tml.to_sae_lens(conca, model=model)
    with tml.hooked(plain, conca.splice(include_first=True)):
        wanted = tiny.own_logits(plain, ids)
    assert_close(model.run_with_saes(ids, saes=[sae]), wanted)
    tiny.assert_differs(wanted, tiny.own_logits(plain, ids))
    theirs, rows = lens_saes.run_evals(sae, model, tiny.corpus(30))
    ours = tml.evals.fidelity(conca, plain, rows).set_index("metric").value
    assert ours["ce_spliced"] == pytest.approx(theirs["ce_loss_with_sae"], rel=1e-5)
    assert ours["ce_zeroed"] == pytest.approx(theirs["ce_loss_with_ablation"], rel=1e-5)


@pytest.mark.parametrize("host", LENS)
def test_a_hook_that_a_spliced_sae_would_silence_is_refused(host):
    model, conca, ids = lens_saes.lens_model(host), tiny.conca(), torch.tensor([[0, 5, 6, 7]])
    sae = tml.to_sae_lens(conca, model=model)
    spliced = model.run_with_saes(ids, saes=[sae])
    with tml.hooked(model, conca.steer(3)), pytest.raises(ValueError, match="no hook there would fire"):
        model.run_with_saes(ids, saes=[sae])
    with model.saes([sae]), pytest.raises(ValueError, match="no hook there would fire"):
        model.add_hook(conca.steer(3))
    assert torch.equal(model.run_with_saes(ids, saes=[sae]), spliced)


def test_weights_that_sae_lens_would_not_convert_are_refused():
    with pytest.raises(ValueError, match="does not convert"):
        tml.to_sae_lens(tiny.conca("final"), model=tiny.build("bridge-processed"))
    with pytest.raises(ValueError, match="needs to know the site"):
        tml.to_sae_lens(tiny.trained(torch.randn(50, 4)))


def test_registering_again_is_harmless():
    saes = importlib.reload(importlib.import_module("tokmix_lens.saes"))
    assert sae_lens.registry.get_sae_class("conca")[0] is saes.exporting.ConCASAE
