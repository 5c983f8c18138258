"""The sampled penalty beside the exact one and beside none, at a strength that changes the codes.

Arguments: the store that quality.py wrote, the width, the steps, and the number of seeds.
"""

import sys

import pandas as pd

import tokmix_lens as tml

store, (width, steps, seeds), results = tml.load(sys.argv[1]), map(int, sys.argv[2:]), []
for seed in range(seeds):
    for affine in (True, False):
        for name, changes in {"exact": {"penalty_rows": None}, "default": {}, "none": {"alpha": 0}}.items():
            config = tml.ConCAConfig(
                objective="surrogate",
                width=width,
                steps=steps,
                affine=affine,
                seed=seed,
                **{"alpha": 0.1} | changes,
            )
            history = tml.train_conca(store, config, eval_every=steps, progress=False).history
            results.append(
                (affine, name, history.mse.iloc[-1], history.penalty.iloc[0] - history.penalty.iloc[-1])
            )
            print(seed, *results[-1], flush=True)
table = pd.DataFrame(results, columns=["affine", "penalty", "mse", "fall"])
print(table.groupby(["affine", "penalty"]).agg(["mean", "std"]))
