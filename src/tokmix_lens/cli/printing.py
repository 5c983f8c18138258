"""Print results for a person to read."""

import json
import sys
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch

from tokmix_lens.core.checks import check_choice
from tokmix_lens.core.views import View
from tokmix_lens.mixture.probe import TokenMixtureProbe
from tokmix_lens.models.pretrained import load_model
from tokmix_lens.steering.strength import Steerable, as_directions
from tokmix_lens.studies import text_views

_TOKENS_SHOWN = 20


def load(name: str, dtype: str = "float32", device: str | None = None) -> Any:
    """Load a model, saying so on stderr."""
    check_choice("--dtype", dtype, ("float32", "bfloat16", "float16"))
    print(f"Loading {name} ...", file=sys.stderr)
    check_device(device)
    try:
        return load_model(name, host="transformers", dtype=getattr(torch, dtype), device=device)
    except OSError as error:
        raise OSError(
            f"Can't load the model {name!r}: name its id or its folder with --model. {error}"
        ) from error


def check_device(device: str | None) -> None:
    """Refuse a `--device` that is not there."""
    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {device} can't be used here ({error}). Try --device cpu.") from error


def show_probe(probe: TokenMixtureProbe) -> None:
    """The tokens by class, and the test accuracy beside the baselines."""
    print(f"\n{probe.n_tokens_} tokens at site {probe.site_}, each under the class that it favours most:")
    for label, rows in probe.tokens_.drop_duplicates("token_id").groupby("label"):
        shown = [f'"{token}"' for token in rows["token"][:_TOKENS_SHOWN]] + ["..."] * (
            len(rows) > _TOKENS_SHOWN
        )
        print(f"  {label}: {'  '.join(shown)}")
    print(f"\nHeld-out accuracy on {probe.report_['n_test'][0]} texts (95% interval):")
    for row in probe.report_.itertuples():
        print(f"  {row.method:<20} {_accuracies(row)}")


def _accuracies(row: Any) -> str:
    plain = f"{row.accuracy:6.1%}  ({row.low:.1%} to {row.high:.1%})"
    return f"{plain:<27} balanced {row.balanced:6.1%}  ({row.balanced_low:.1%} to {row.balanced_high:.1%})"


def show_steering(
    model: Any,
    direction: Steerable,
    prompts: Sequence[str],
    alphas: Sequence[float] = (-4, 0, 4),
    **options: Any,
) -> View:
    """Continuations at each strength, with the same draws."""
    view = text_views.show_steering(model, direction, list(dict.fromkeys(prompts)), alphas, **options)
    assert view.table is not None
    print(f"\nSteering toward {as_directions(direction)[0].name!r} (with the same draws at each alpha):")
    for prompt, rows in view.table.groupby("prompt", sort=False):
        print(f"  {prompt}")
        for row in rows.itertuples():
            print(f"    alpha {row.alpha:>2.3g}: {json.dumps(row.continuation, ensure_ascii=False)}")
    return view


def show_comparison(table: pd.DataFrame) -> None:
    """A block for each metric: each dictionary's value and interval, and how it stands to the controls."""
    width = max(map(len, table["dictionary"]))
    for metric, rows in table.groupby("metric", sort=False):
        print(f"\n{metric} ({rows['unit'].iloc[0]}; 95% interval, n={rows['n'].iloc[0]})")
        for row in rows.fillna({"verdict": ""}).itertuples():
            interval = f"({row.low:.4g} to {row.high:.4g})"
            print(f"  {row.dictionary:<{width}} {row.value:>10.4g}  {interval:<26} {row.verdict}".rstrip())


def show_sweeps(table: pd.DataFrame) -> None:
    """For each task, every method's test accuracy at the site that validation chose."""
    for task, rows in table[table["chosen"]].groupby("task", sort=False):
        print(f"\n{task}: accuracy on {rows['n_test'].iloc[0]} test rows (95% interval)")
        if not rows["beats_chance"][rows["role"] == "mixture"].any():
            print("  No mixture is shown to beat chance.")
        width = max(map(len, rows["method"]))
        for row in rows.itertuples():
            budget, site = (
                "" if pd.isna(v) else f"{name} {v}" for name, v in (("K", row.k), ("site", row.site))
            )
            print(f"  {row.method:<{width}} {budget:<9} {site:<8} {_accuracies(row)}")
