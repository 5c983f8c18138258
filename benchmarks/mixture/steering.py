"""Ten-token sentiment directions beside other ways to steer, at equal KL.

Its argument is the folder of activations that readability.py uses.
"""

import sys
from pathlib import Path

import torch

import tokmix_lens as tml
from benchmarks.common.judge import PROMPTS, positive
from benchmarks.mixture.readability import MODELS, SEEDS, held_out_sentiment
from tokmix_lens.mixture.baselines import Labelled, dense_probe, difference_in_means


def directions(model, folder):
    """What find_mixture gives for each seed, and both baselines at each site that it chooses."""
    data = held_out_sentiment()
    store = folder / "sentiment_short"
    y = torch.tensor(data["label"].to_numpy() == "positive").long()
    found = {}
    for seed in SEEDS:
        probe = tml.find_mixture(model, data["text"], data["label"], seed=seed, to=store, progress=False)
        found[f"ten tokens, seed {seed}"] = probe.direction("positive")
    for site in dict.fromkeys(direction.site for direction in list(found.values())):
        acts = tml.capture(model, data["text"], [site], to=store)[site]
        origin = acts.origin
        x = origin.as_seen(acts.tensor)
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
