"""What earlier releases saved opens with the same numbers. Never write the saved folders again."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import tiny
import tokmix_lens as tml

SAVED = Path(__file__).parents[1] / "saved-0.3"
FIGURES = json.loads((SAVED / "figures.json").read_text())
OBJECTIVES = ["posterior", "surrogate"]


def with_hook(model, hook):
    return tiny.log_probs(model, hooks=[hook])[:, 5].tolist()


def assert_figures(dictionary, model, wanted, history=True):
    store = tml.load(SAVED / "store")
    found = {
        "codes": dictionary.encode(store)[:, 3].tolist(),
        "rebuilt": dictionary(store)[:, 0].tolist(),
        "on": dictionary.level("on").nan_to_num().tolist(),
        "spliced": with_hook(model, dictionary.splice()),
    } | ({"history": dictionary.history.mse.tolist()} if history else {})
    for name, values in found.items():
        assert values == pytest.approx(wanted[name], abs=1e-3), name


@pytest.mark.parametrize("name", ["store", "store-last"])
def test_a_store(model, name):
    assert tml.load(SAVED / name, model=model).tensor[:, 0].tolist() == FIGURES[name]


@pytest.mark.parametrize("name", ["mixture", "mixture-final", "mixture.gguf"])
def test_a_direction(model, name):
    direction = tml.load(SAVED / name, model=model)
    hook = direction.steer(1, units="vector") if name.endswith("gguf") else direction.steer(4)
    assert with_hook(model, hook) == pytest.approx(FIGURES[name]["steered"], abs=1e-3)
    assert direction.tokens.token.tolist() == FIGURES[name]["tokens"]
    with pytest.raises(ValueError, match="another model"):
        tml.load(SAVED / name, model=tiny.build("transformers", seed=1))


@pytest.mark.parametrize("name", [*OBJECTIVES, "sae"])
def test_a_dictionary(model, name):
    assert_figures(tml.load(SAVED / name, model=model), model, FIGURES[name])


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_conca_that_was_exported_to_sae_lens(plain, objective):
    conca = tml.from_sae_lens(SAVED / f"{objective}-exported", model=plain)
    assert conca.config == tml.load(SAVED / objective).config
    assert conca.config.objective == objective
    assert_figures(conca, plain, FIGURES[objective], history=False)


@pytest.mark.parametrize("name", [*OBJECTIVES, "stream"])
def test_a_checkpoint_goes_on_as_it_would_have(plain, name, tmp_path):
    folder = shutil.copytree(SAVED / f"{name}-checkpoint", tmp_path / "run")
    with pytest.warns(UserWarning, match="step 3 of 6"):
        config = tml.load(folder).config
    live = tml.stream(plain, tiny.corpus(), 1, memory=300 * 4 * tiny.D_MODEL, max_tokens=2000)
    conca = tiny.trained(live if name == "stream" else tiny.token_rows(), config, to=folder)
    assert_figures(conca, plain, FIGURES[name], history=False)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_conca_without_vectors_asks_for_one_measuring_call(plain, objective, tmp_path):
    conca, rows = tml.load(SAVED / objective, model=plain), tiny.token_rows()
    uses = [
        lambda c: c.steer(3),
        lambda c: c.clamp(3),
        lambda c: c.ablate(3),
        lambda c: c.patch(3, rows[:1].tensor),
        lambda c: tml.nearest_features(tiny.direction(plain), c),
        lambda c: tml.show_concept(plain, c, 3, rows),
    ]
    for use in uses:
        with pytest.raises(ValueError, match=r"measure_levels\(acts\)"):
            use(conca)
    codes = conca.encode(rows)
    conca.measure_levels(rows)
    again = tml.load(conca.save(tmp_path / "again"))
    assert all(use(again) is not None for use in uses)
    assert torch.equal(again.encode(rows), codes)
    assert torch.equal(again.vectors, conca.vectors)
