"""A small result of every study, with names that would be markup if they were not escaped."""

import functools

import numpy as np
import pandas as pd

import tiny
import tokmix_lens as tml

HOSTILE = "<script>window.ran=1</script><b>$x$"


@functools.cache
def fitted():
    model, data = tiny.build("transformers"), tml.sentiment_examples()
    data = data.replace({"label": {"positive": HOSTILE}})
    return model, data, tml.find_mixture(model, data.text, data.label, k=6, groups=data.group)


@functools.cache
def tables():
    model, data, probe = fitted()
    acts, conca, random = (
        tml.capture(model, data.text, probe.site_),
        tiny.conca(probe.site_),
        np.random.default_rng(0),
    )
    brain = tml.Brain(data.text[:30], random.normal(size=30), random.normal(size=(2, 30, 500)))
    short = {
        "kls": [0.05, 0.2],
        "samples": 1,
        "max_new_tokens": 3,
        "neutral": tiny.TEXTS,
        "instruction": "Do.",
    }
    pairs = tml.evals.capture_pairs(model, tml.read_pairs()[:60], site=1)
    grid = {
        "norm": ["layer", "batch"],
        "surrogate": "elu",
        "alpha": [0.1, 1],
        "metric": "mpc",
        "value": [0.5, 0.6],
    }
    return {
        "sweep": tml.sweep(model, data.text, data.label, [2, 10]),
        "tokens": probe.tokens_,
        "knock_out": tml.knock_out(probe, acts, data.label, draws=9),
        "stability": tml.stability(probe, acts, data.label, draws=2),
        "overlap": tml.token_overlap({HOSTILE: probe, "again": probe}),
        "alignment": tml.feature_alignment(probe, conca, acts, data.label, draws=9, shuffles=5),
        "brain": tml.brain_alignment(model, brain, 4, draws=5),
        "steering": tml.evaluate_steering(
            model, {HOSTILE: probe.direction(HOSTILE)}, data.text[:8], lambda t: list(map(len, t)), **short
        ),
        "patching": tml.activation_patching(model, "a <b> c", "x <b> c", (5, 6)),
        "comparison": tml.compare(
            {HOSTILE: conca}, model, tiny.unseen(9), only=["reconstruction", "sparse_probing"]
        ),
        "tsne": pd.DataFrame({"x": [0.5, 1], "y": [2.0, 3], "label": [True, False]}),
        "diversity": tml.evals.diversity(tml.unembedding(model, basis="raw")),
        "sufficiency": tml.evals.sufficiency(pairs),
        "training": conca.history,
        "ablation": pd.DataFrame(grid),
    }
