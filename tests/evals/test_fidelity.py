import pandas as pd
import pytest
import torch
from scipy.spatial.distance import jensenshannon

import lens_saes
import tiny
import tokmix_lens as tml
from planted import Linear, noise, values
from tokmix_lens import evals
from tokmix_lens.evals.fidelity import _LOGITS_AT_ONCE

TEXTS = tiny.corpus(7)


@pytest.mark.parametrize(
    ("architecture", "site"), [("gpt2", "embed"), ("gpt2", 1), ("gpt2", "final"), ("gemma2", 1), ("phi", 2)]
)
def test_fidelity_is_the_plain_formula_on_the_models_own_logits(architecture, site):
    plain, conca, found = (
        tiny.build("transformers", architecture),
        tiny.conca(site, "transformers", architecture),
        [],
    )
    for text in TEXTS:
        ids = tml.tokenize(plain, text).ids
        p = tiny.own_logits(plain, ids)[0, 1:-1].double().softmax(dim=1)
        with tml.hooked(plain, conca.splice()):
            q = tiny.own_logits(plain, ids)[0, 1:-1].double().softmax(dim=1)
        for a, b, target in zip(p, q, ids[0, 2:], strict=True):
            found.append(
                {
                    "top1_match": float(a.argmax() == b.argmax()),
                    "top10_overlap": len({*a.topk(10).indices.tolist()} & {*b.topk(10).indices.tolist()})
                    / 10,
                    "js": jensenshannon(a, b) ** 2,
                    "kl": float((a * (a / b).log()).sum()),
                    "ce_increase": float((a[target] / b[target]).log()),
                }
            )
    wanted = pd.DataFrame(found).mean()
    for host in (
        ("transformers", "nnsight", "bridge", "bridge-processed")
        if architecture == "gpt2"
        else ("transformers", "bridge")
    ):
        ours = values(evals.fidelity(conca, tiny.build(host, architecture), TEXTS))
        assert ours[wanted.index].tolist() == pytest.approx(wanted.tolist(), rel=2e-3, abs=1e-5)


def test_a_perfect_and_an_empty_dictionary_mark_the_ends_of_the_scale(model):
    named = {"whole": Linear(torch.eye(32), site=1), "none": Linear(torch.zeros(4, 32), site=1)}
    table = evals.fidelity(named, model, TEXTS).set_index(["dictionary", "metric"]).value
    assert table["whole"][
        ["top1_match", "top10_overlap", "ce_recovered", "js", "kl"]
    ].tolist() == pytest.approx([1, 1, 1, 0, 0], abs=1e-5)
    assert table["none", "ce_recovered"] == pytest.approx(0, abs=1e-4)
    assert table["none", "top1_match"] < 0.3
    assert not tml.active_hooks(model)


def test_fidelity_is_the_same_at_any_batch_size(plain, monkeypatch):
    conca = tiny.conca()
    wanted = evals.fidelity(conca, plain, TEXTS, max_length=12)
    monkeypatch.setitem(_LOGITS_AT_ONCE, "cpu", (5000, 1500))
    pd.testing.assert_frame_equal(
        evals.fidelity(conca, plain, TEXTS, max_length=12, batch_tokens=1), wanted, atol=1e-4
    )
    assert (wanted.n == len(TEXTS)).all()


def test_reconstruction_has_known_answers_in_each_unit():
    rows, half = 3 * noise(4000, 8), Linear(torch.eye(8)[:4])
    for batch_size in (7, 4000):
        found = values(evals.reconstruction(half, rows, batch_size=batch_size))
        assert found.to_dict() == pytest.approx({"mse": 36, "error_norm": 3 * 1.88, "fvu": 0.5}, rel=0.02)
        assert found["mse"] == pytest.approx(rows[:, 4:].square().sum(dim=1).mean().item())
    assert values(evals.reconstruction(Linear(torch.zeros(1, 8)), rows))["fvu"] == pytest.approx(1, abs=1e-3)
    sae = tml.from_sae_lens(lens_saes.sae("topk", {"k": 3}))
    assert evals.reconstruction(sae, tiny.token_rows()).set_index("metric").loc[
        "l0", ["value", "n"]
    ].tolist() == [3, 120]


def test_errors_are_in_the_units_of_the_activations_given():
    conca, processed = tiny.conca("final"), tiny.build("bridge-processed")
    before, after = (
        tml.capture(processed, TEXTS, "final", pool="tokens", hooks=h) for h in ([], [conca.splice()])
    )
    assert conca.evaluate(before)["mse"] == pytest.approx(
        (after.tensor - before.tensor).square().sum(dim=1).mean().item(), rel=1e-3
    )
