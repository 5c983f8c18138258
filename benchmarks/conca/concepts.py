"""Whether the default ConCA's codes are concepts, beside a TopK SAE and every control, on Pythia-70m.

Its argument is the folder of `tokmix-lens reproduce conca` at the small scale, whose rows and SAE it uses.
The objective's constants were chosen on the even-numbered concepts and tasks, so this reports the
odd-numbered.
"""

import os
import sys
from itertools import islice
from pathlib import Path

import pandas as pd
import torch
from scipy.stats import ttest_rel

import tokmix_lens as tml
from benchmarks.common.real_data import documents

SIZE, SEEDS = {"width": 2048, "steps": 1200, "batch_size": 1024}, range(3)


def inputs(model, cache):
    if not cache.exists():
        tasks = [(name, task) for name, task in tml.sae_probes_tasks().items() if not isinstance(task, tuple)]
        pairs = tml.evals.capture_pairs(
            model, Path(os.environ["TOKMIX_DATA"]) / "counterfactual_pairs.csv", site="final"
        )
        sizes = {"n_train": 128, "n_test": 128, "max_length": 128}
        torch.save((pairs, tml.evals.capture_tasks(model, dict(tasks[1::2]), site="final", **sizes)), cache)
    return torch.load(cache, weights_only=False)


def scores(dictionary, pairs, tasks):
    published = tml.evals.mpc(dictionary, pairs, splits=1, detail=True).query(
        "metric in ('mpc', 'mpc_shuffled')"
    )
    held = tml.evals.pair_auc(dictionary, pairs[1::2], detail=True)
    return pd.concat([published, held, tml.evals.sparse_probing(dictionary, tasks, ks=1, detail=True)])


if __name__ == "__main__":
    folder, model = Path(sys.argv[1]), tml.load_model("EleutherAI/pythia-70m", host="transformers")
    store, (pairs, tasks) = tml.load(folder / "activations"), inputs(model, folder / "inputs.pt")
    tables = [
        scores(tml.load(folder / "dictionaries" / name), pairs, tasks).assign(dictionary=name)
        for name in ("topk-0", "conca-layer-0")
    ]
    for seed in SEEDS:
        conca = tml.train_conca(store, tml.ConCAConfig(**SIZE, seed=seed), eval_every=600, progress=False)
        named = {"conca": conca, **tml.controls(store, SIZE["width"], seed=seed)}
        tables += [
            scores(dictionary, pairs, tasks).assign(dictionary=name) for name, dictionary in named.items()
        ]
    items = pd.concat(tables).groupby(["metric", "item", "dictionary"])["value"].mean().unstack()
    print(items.groupby("metric").mean().T.round(3).to_string())
    for metric, rows in items.groupby("metric"):
        for name in rows.columns.drop("conca"):
            lead = (rows["conca"] - rows[name]).mean()
            low, high = ttest_rel(rows["conca"], rows[name]).confidence_interval()
            print(f"{metric}: over {name} by {lead:+.3f} ({low:+.3f} to {high:+.3f}), n={len(rows)}")
    unseen = [text[:500] for text in islice(documents(), 100)]
    print(tml.evals.fidelity({"conca": conca}, model, unseen, progress=False).to_string())
    print(tml.synthetic_graph(progress=False).round(3).to_string())
