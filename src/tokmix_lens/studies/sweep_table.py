"""From a sweep's fits to its table: intervals, the chosen sites, and each method against the others."""

import numpy as np
import pandas as pd

from tokmix_lens.core.table_kinds import of_kind
from tokmix_lens.mixture.baselines import BASELINES, CONTROLS, DENSE_PROBE, MIXTURE, RECIPE, SOLVERS
from tokmix_lens.stats.accuracy import accuracies
from tokmix_lens.stats.intervals import lead_interval, retained_interval
from tokmix_lens.studies.study_inputs import SplitTexts

SATURATED = 0.95
_ROLES = {MIXTURE: "mixture"} | dict.fromkeys(BASELINES, "baseline") | dict.fromkeys(CONTROLS, "control")


def method_name(kind: str, solver: str) -> str:
    """A name stands for one solver, so whatever the paper's recipe fits says so."""
    if kind == MIXTURE:
        return SOLVERS[solver]
    return f"{kind}, {RECIPE}" if solver == "paper" else kind


def sweep_table(fits: pd.DataFrame, split: SplitTexts, kinds: list[str]) -> pd.DataFrame:
    """`fits` has each fit's `kind`, `solver` and record. Rows come in the order of `kinds`."""
    test = split.parts == "test"
    class_ids, clusters = split.class_ids[test], split.clusters[test]
    types = {"k": "Int64", "n_tokens": "Int64", "site": object, "validation": float, "loss": float}
    fits = fits.astype(types).assign(
        order=fits["kind"].map(kinds.index),
        method=list(map(method_name, fits["kind"], fits["solver"])),
        role=[_ROLES[kind] for kind in fits["kind"]],
    )
    fits = fits.sort_values(["order", "solver", "k"], kind="stable", ignore_index=True)
    hits = [np.array(list(digits), float) / n for digits, n in zip(fits["hits"], fits["draws"], strict=True)]
    ranked = fits.sort_values(["validation", "loss"], ascending=[False, True], kind="stable")
    best = ranked.drop_duplicates(["method", "k"]).sort_index()
    table = fits[["method", "role", "solver", "k", "n_tokens", "site", "validation"]]
    table = table.join(pd.DataFrame(accuracies(row, class_ids, clusters) for row in hits))
    table = table.assign(chosen=table.index.isin(best.index), saturates=False)

    def fill(name: str, row: int, interval: tuple[float, ...]) -> None:
        table.loc[row, [name, f"{name}_low", f"{name}_high"]] = interval

    for name in ("retention", "of_dense", "lead"):
        table[[name, f"{name}_low", f"{name}_high"]] = np.nan
    mixtures, dense = best[best["kind"] == MIXTURE], best.index[best["method"] == DENSE_PROBE]
    at_budget = dict(zip(zip(mixtures["solver"], mixtures["k"], strict=True), mixtures.index, strict=True))
    for (kind, solver), rows in best.groupby(["kind", "solver"]):
        for row, k in rows["k"].items():
            if len(dense):
                fill("of_dense", row, retained_interval(hits[row], hits[dense[0]], clusters))
            if kind == MIXTURE:
                fill("retention", row, retained_interval(hits[row], hits[rows.index[-1]], clusters))
            # A control is set against the mixture of its own solver, and the recipe against ours.
            rival = at_budget.get(("forward" if kind == MIXTURE else solver, k), row)
            if rival != row:
                fill("lead", row, lead_interval(hits[rival], hits[row], clusters))
        if kind == MIXTURE:
            enough = rows["validation"] >= SATURATED * rows["validation"].iloc[-1]
            table.loc[enough.idxmax(), "saturates"] = True
    return of_kind("sweep", table)
