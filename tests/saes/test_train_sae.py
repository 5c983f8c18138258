import pytest
import torch

import tiny
import tokmix_lens as tml
from tiny import assert_close, log_probs
from tokmix_lens.saes.annealing import PAnnealSAEConfig
from tokmix_lens.saes.train_sae import KINDS

SMALL = {"width": 64, "batch_size": 128, "device": "cpu", "progress": False}


def planted(n=4000):
    """Three of 24 directions a row, far from the origin and from unit scale."""
    generator = torch.Generator().manual_seed(0)
    directions = torch.nn.functional.normalize(torch.randn(24, 16, generator=generator), dim=1)
    on = torch.rand(n, 24, generator=generator).argsort(dim=1) < 3
    return 50 * (on * (1 + torch.rand(n, 24, generator=generator))) @ directions + 300, directions


@pytest.mark.parametrize("kind", KINDS)
def test_every_rival_finds_planted_directions_in_raw_units(kind):
    rows, directions = planted()
    options = (
        {"k": 3}
        if "topk" in kind
        else {"l0_coefficient": 0.2}
        if kind == "jumprelu"
        else {"l1_coefficient": 0.7}
    )
    sae, barely = (
        tml.train_sae(rows, kind, steps=steps, lr=0.01, site=0, **SMALL, **options) for steps in (500, 1)
    )

    def recovery(dictionary):
        return (directions @ torch.nn.functional.normalize(dictionary.decoder, dim=1).T).amax(dim=1).mean()

    assert recovery(sae) > 0.9 > 0.7 > recovery(barely)
    assert sae.history.step.tolist() == [0, 100, 200, 300, 400, 500]
    assert sae.evaluate(rows)["fvu"] == pytest.approx(sae.history.fvu.iloc[-1], rel=0.3)
    assert sae.history.fvu.iloc[-1] < 0.3
    assert sae.history.l0.iloc[-1] < 16
    assert sae.history.attrs == {"kind": "training"}


def test_a_trained_sae_is_seeded_and_knows_its_origin(plain, tmp_path):
    state = torch.get_rng_state()
    sae, again, other = (
        tml.train_sae(tiny.token_rows(), steps=5, k=8, seed=seed, **SMALL) for seed in (0, 0, 1)
    )
    tiny.assert_same_weights(sae, again)
    assert not torch.equal(sae.decoder, other.decoder)
    assert torch.equal(state, torch.get_rng_state())
    loaded, processed = tml.load(sae.save(tmp_path)), tiny.build("bridge-processed")
    assert loaded.origin == tiny.token_rows().origin
    code = int(loaded.level("on").nan_to_num().argmax())
    for hook in (loaded.splice(), loaded.clamp(code)):
        assert_close(log_probs(processed, hooks=[hook]), log_probs(plain, hooks=[hook]), 1e-3)
    with pytest.raises(ValueError, match="another model"):
        loaded.check(tiny.build("transformers", seed=1))


def test_p_falls_in_stages_and_makes_codes_sparser():
    config = PAnnealSAEConfig(d_in=2, d_sae=2, anneal_start=100, anneal_end=200, n_stages=4)
    assert [config.p_at(step) for step in (99, 100, 125, 199, 999)] == pytest.approx([1, 0.8, 0.6, 0.2, 0.2])
    options = {"steps": 400, "lr": 0.01, "site": 0, "l1_coefficient": 0.3} | SMALL
    annealed, fixed = (
        tml.train_sae(planted()[0], "p_anneal", p_end=p, **options).history.l0.iloc[-1] for p in (0.2, 1)
    )
    assert annealed < 0.8 * fixed


def test_an_interrupt_keeps_the_sae_and_bad_options_are_named():
    def stop(row):
        if row["step"] == 3:
            raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="stopped at step 3 of 9"):
        assert not tml.train_sae(tiny.token_rows(), steps=9, eval_every=1, callback=stop, **SMALL).finished
    with pytest.raises(TypeError, match=r"no option 'k'.*'l1_coefficient'"):
        tml.train_sae(tiny.token_rows(), "standard", k=3, **SMALL)
