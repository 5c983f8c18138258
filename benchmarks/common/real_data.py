"""The public data sets in the folder that TOKMIX_DATA names, split for fitting and testing."""

import json
import os
from pathlib import Path

import numpy as np
import torch

import tokmix_lens as tml
from tokmix_lens.mixture.baselines import Labelled, dense_probe


def read(name):
    return tml.read_labelled(Path(os.environ["TOKMIX_DATA"]) / f"{name}.csv")


def corpus():
    return Path(os.environ["TOKMIX_DATA"]) / "corpus.jsonl"


def documents():
    """The corpus's texts, one at a time."""
    with corpus().open(encoding="utf-8") as file:
        for line in file:
            yield json.loads(line)["text"]


def fit_and_test_rows(model, name, site):
    """`(activations, class numbers)` for 4,000 rows to fit and the next 1,000, with groups kept whole."""
    data = read(name)
    if "group" in data:
        data = data.iloc[np.argsort(data["group"].factorize()[0], kind="stable")]
    data = data[:5000]
    acts, y = tml.capture(model, data["text"], site), torch.tensor(data["label"].factorize(sort=True)[0])
    return (acts[:4000], y[:4000]), (acts[4000:], y[4000:])


def dense_accuracy(fit, test):
    """Of a dense probe that is tuned on the last 800 of the rows to fit, then refitted on them all."""
    x, y = fit[0].tensor, fit[1]
    predicted = dense_probe(Labelled(x[:3200], y[:3200]), Labelled(x[3200:], y[3200:])).predict(
        test[0].tensor
    )
    return float(np.mean(predicted == test[1].numpy()))
