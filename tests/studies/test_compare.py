import numpy as np
import pandas as pd
import pytest

import lens_saes
import tiny
import tokmix_lens as tml
from planted import values
from tokmix_lens.evals.intervals import scores
from tokmix_lens.studies.verdicts import judged

TEXTS, PAIRS = tiny.corpus(20), tml.read_pairs().groupby("concept").head(8)[:40]


def test_compare_gives_each_evaluations_own_figures_beside_controls_of_equal_width(plain, examples):
    conca, sae = tiny.conca(), tml.from_sae_lens(lens_saes.sae("topk"))
    tasks = {"mood": examples, "moved": (examples[:100], examples[100:])}
    table = tml.compare({"conca": conca, "sae": sae}, plain, iter(TEXTS), pairs=PAIRS, tasks=tasks)
    found = table.set_index(["dictionary", "metric"])
    untrained = [
        f"{kind} {width}"
        for width in (64, 128)
        for kind in ("untrained", "untrained-covariance", "untrained-data")
    ]
    assert table.dictionary.unique().tolist() == ["conca", "sae", "neurons", "pca", *untrained]
    assert table.query("metric == 'l0'").dictionary.tolist() == ["sae"]
    assert not found.loc["sae"].control.str.endswith("128").any()
    assert table.eval("low <= value <= high").all()
    assert found.verdict["sae", "fvu"].startswith("worse than")

    reading = {"like": conca, "max_length": 16}
    captured = tml.evals.capture_tasks(plain, tasks, **reading)
    for alone in (
        tml.evals.mpc(conca, tml.evals.capture_pairs(plain, PAIRS, **reading)),
        tml.evals.fidelity(conca, plain, TEXTS, max_length=16),
        tml.evals.reconstruction(conca, tml.capture(plain, TEXTS, pool="tokens", **reading)),
        tml.evals.few_shot(conca, captured),
        tml.evals.shifted(conca, captured),
        tml.evals.sparse_probing(conca, captured),
    ):
        assert found.value["conca"][alone.metric].tolist() == pytest.approx(values(alone).tolist(), abs=1e-5)


def test_a_verdict_needs_a_lead_on_the_same_items_over_every_control():
    random = np.random.default_rng(0)
    difficulty, jitter = random.uniform(0, 0.8, 30), random.normal(0, 0.01, 30)
    leads = {
        "good": 0.02 + jitter,
        "level": jitter - jitter.mean(),
        "bad": jitter - 0.02,
        "pca": 0,
        "neurons": -0.1,
    }
    items = pd.concat(
        scores(metric, range(30), difficulty + lead).assign(dictionary=name)
        for name, lead in leads.items()
        for metric in ("mpc", "kl", "l0")
    )
    table = judged(items, dict.fromkeys(("good", "level", "bad"), ("neurons", "pca"))).set_index(
        ["metric", "dictionary"]
    )
    assert table.verdict["mpc"].tolist() == [
        "beats every control",
        "not shown to beat pca",
        "worse than pca",
        "control",
        "control",
    ]
    assert (
        table.low["mpc", "good"] < table.value["mpc", "pca"]
    )  # Unpaired, the lead would be lost in the spread.
    assert table.margin["mpc", "good"] == pytest.approx(0.02 + jitter.mean())
    assert table.verdict["kl", "bad"] == "worse than neurons"
    assert table.verdict["l0", "good"] == ""


def test_what_cannot_be_compared_is_refused(plain):
    conca, sae = tiny.conca(), lens_saes.sae(prepend_bos=False)
    for given, options, message in [
        ({"a": conca, "b": tiny.conca(0)}, {}, "only at one site"),
        ({"a": conca, "b": tml.from_sae_lens(sae)}, {}, "Choose with bos="),
        ({"a": sae}, {}, "use from_sae_lens"),
        ({"pca": conca}, {}, "those of controls"),
        (conca, {}, "by name"),
        ({"a": conca}, {"only": ["auc"]}, "only must be some of"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            tml.compare(given, plain, TEXTS, **options)


def test_rounding_gets_no_verdict(plain):
    exact = tiny.trained(tiny.token_rows(), tml.ConCAConfig(width=64, steps=5, batch_size=128))
    table = tml.compare({"exact": exact}, plain, TEXTS, only=["reconstruction", "fidelity"]).query(
        "dictionary == 'exact'"
    )
    assert set(table.verdict) == {"exact, as any complete basis is", ""}
