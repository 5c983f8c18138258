"""A code's verbs, judged by the language that Pythia-70m then writes."""

from itertools import chain

import numpy as np
import pytest

import tokmix_lens as tml
from benchmarks.conca import code_steering
from tokmix_lens.data.corpus import Corpus

pytestmark = pytest.mark.pretrained


def test_the_code_that_detects_a_language_writes_it(data_folder, monkeypatch):
    monkeypatch.setattr(code_steering, "N_PROMPTS", 24)
    monkeypatch.setattr(code_steering, "KLS", (1.0,))
    model = tml.load_model("EleutherAI/pythia-70m", host="transformers")
    sentences = code_steering.thirds()[0].query("label in ('French', 'German')")["text"][:150]
    texts = chain(sentences, Corpus(data_folder / "corpus.jsonl", None, "utf-8"))
    rows = tml.capture(model, texts, 3, pool="tokens", max_tokens=50_000, max_length=128, progress=False)
    conca = tml.train_conca(rows, tml.ConCAConfig(width=1024, steps=400, batch_size=512), progress=False)
    assert 0 < conca.evaluate(rows)["outsized_rows"] < 0.05

    table = code_steering.run(model, {"conca": conca}, 3, ["French", "German"])
    share = table.groupby("setting")["hits"].agg(lambda hits: np.concatenate(hits.tolist()).mean())
    controls = share[["English prompts", "a random direction, KL 1.0", "its decoder row, KL 1.0"]]
    assert controls.max() < 0.1
    assert min(share["steer, KL 1.0"], share["clamp to the language's 90th percentile"]) > 0.25
    assert share["ablate, on the language's prompts"] < share["ablate another code"] - 0.25
    assert table["variety"][~table["setting"].isin(controls.index)].min() > 0.7
