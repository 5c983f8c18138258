"""Ten-token sentiment directions beside other ways to steer, at equal KL.

Its argument is the folder of activations that readability.py uses.
"""

import sys
from pathlib import Path

import torch

import tokmix_lens as tml
from benchmarks.common.judge import PROMPTS, positive
from benchmarks.common.real_data import read
from benchmarks.mixture.readability import MODELS, SEEDS, TUNING_ROWS
from tokmix_lens.mixture.baselines import Labelled, dense_probe, difference_in_means
from tokmix_lens.studies import find_mixture


def directions(model, folder):
    """What find_mixture gives for each seed, and both baselines at each site that it chooses."""
    data = read("sentiment_short")
    stores = tml.capture(
        model, data["text"], range(model.config.num_hidden_layers), to=folder / "sentiment_short"
    )
    data, acts = (
        data[TUNING_ROWS:].reset_index(drop=True),
        {site: a[TUNING_ROWS:] for site, a in stores.items()},
    )
    find_mixture.capture, y, found = (
        lambda *_, **__: acts,
        torch.tensor(data["label"].to_numpy() == "positive").long(),
        {},
    )
    for seed in SEEDS:
        probe = tml.find_mixture(model, data["text"], data["label"], seed=seed, progress=False)
        found[f"ten tokens, seed {seed}"] = probe.direction("positive")
    for site in dict.fromkeys(direction.site for direction in list(found.values())):
        origin = acts[site].origin
        x = origin.as_seen(acts[site].tensor)
        fits = {"difference in means": difference_in_means(Labelled(x, y))}
        if site == found["ten tokens, seed 0"].site:
            fits["dense probe"] = dense_probe(Labelled(x[1600:], y[1600:]), Labelled(x[:1600], y[:1600]))
        for name, fit in fits.items():
            found[f"{name}, block {site}"] = tml.Direction(
                origin.as_seen(fit.vectors.diff(dim=0)[0]), origin=origin
            )
    return found


if __name__ == "__main__":
    for short in sys.argv[2:] or MODELS:
        model, folder = tml.load_model(MODELS[short], host="transformers"), Path(sys.argv[1]) / short
        found = directions(model, folder)
        print(*found.values(), sep="\n")
        instruction = "The following is a very positive, enthusiastic review."
        table = tml.evaluate_steering(
            model,
            found,
            PROMPTS,
            positive,
            kls=[0.2],
            instruction=instruction,
            max_new_tokens=16,
            progress=False,
        )
        tml.save_table(table, folder / "steering.csv", overwrite=True)
        print(table.round(3).to_string(), flush=True)
