"""Accuracy over layers and token budgets, beside baselines and controls."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from tokmix_lens.activations.rows import Activations, read_rows
from tokmix_lens.core.checks import check_choice, check_count, listing
from tokmix_lens.core.site import Site
from tokmix_lens.core.statistics import grouped_ratio, share_interval
from tokmix_lens.core.unembedding import Unembedding, check_head
from tokmix_lens.data.labels import number_labels
from tokmix_lens.data.splits import split_rows, units_of
from tokmix_lens.hooks.attach import host_of
from tokmix_lens.hooks.capture import capture, parse_sites
from tokmix_lens.hooks.head import unembedding
from tokmix_lens.hooks.hosts.base import Host
from tokmix_lens.hooks.measure import model_origin
from tokmix_lens.hooks.prompts import Texts, checked_items
from tokmix_lens.hooks.slots import attached_hooks_aside
from tokmix_lens.mixture.paper import epochs_for
from tokmix_lens.mixture.probe import TokenMixtureProbe
from tokmix_lens.studies.sweep_methods import BASELINES, BUDGETED, CONTROLS, MIXTURE, RECIPE, SITELESS, Fitter
from tokmix_lens.studies.workspace import digest, opened

PAPER_KS = (10, 100, 1000, 5000, 30000, "all")
SATURATED = 0.95
_COLUMNS_AT_ONCE = 160  # Sites times classes that share the recipe's products.
_ENTRIES_AT_ONCE = 2**28
Job = tuple[str, str, list[Any], list[int]]


@attached_hooks_aside()
def sweep(
    model: Any,
    texts: Texts,
    labels: Any,
    ks: int | str | Iterable[int | str] = PAPER_KS,
    *,
    groups: Any = None,
    sites: Iterable[Site] | None = None,
    acts: Mapping[Site, Activations] | None = None,
    solver: str = "forward",
    baselines: bool | Sequence[str] = True,
    controls: bool | Sequence[str] = True,
    basis: str = "folded",
    epochs: int | None = None,
    seed: int = 0,
    to: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **options: Any,
) -> pd.DataFrame:
    """Fit a mixture of each size at each block, from one capture, beside baselines and controls.

    Rows are split 60:20:20. Everything is fitted on the first part, chosen on the second and reported on the
    third.

    Args:
        model: A model from any host.
        texts: As in `capture`.
        labels: A label of any type for each text.
        ks: Token budgets; `"all"` is the whole vocabulary. Those above `d_model` use the paper's recipe.
        groups: As in `find_mixture`.
        sites: By default every block.
        acts: These texts' activations by site, if you have captured them already.
        solver: `"forward"`, `"paper"`, or `"both"` to add the recipe at every K.
        baselines: True, False, or some of `"difference in means"`, `"linear probe"`, `"random tokens"`,
            `"MLP"` and `"non-negative L1"`.
        controls: True, False, or some of `"shuffled labels"`, `"Gaussian head"`, `"rotated head"`,
            `"text length"` and `"majority class"`.
        basis: As in `unembedding`.
        epochs: For the recipe, the MLP and the L1 baseline. By default 3, or on few rows enough for 110
            steps, the paper's shortest run.
        seed: Fixes the split and the controls.
        to: A folder that keeps activations and finished fits. A sweep that was stopped there goes on.
        progress: Show progress bars.
        **options: Passed to `capture`, such as `chat=True`.

    Returns:
        A row for each `method`, `k` and `site`, with its `validation` accuracy and its test `accuracy` from
        `low` to `high`. Report those that are `chosen`: each method and K at its best site on validation.
        They also have `retention`, the share of the largest K's accuracy; `of_dense`, the share of the linear
        probe's; and `lead`, by how much the mixture of that K is ahead; each with an interval. `saturates`
        marks the least K that retains 95% on validation.
    """
    check_choice("solver", solver, ("forward", "paper", "both"))
    check_choice("pool", options.get("pool", "last"), ("last", "mean"))
    host = host_of(model)
    items = checked_items(host, texts)
    classes, codes = number_labels(labels, len(items))
    parts, units = split_rows(items, classes, codes, groups, seed), units_of(items, groups)
    head = unembedding(model, basis=basis)
    epochs = epochs_for(int((parts == "train").sum())) if epochs is None else epochs
    TokenMixtureProbe(head, epochs=epochs).check_parameters()
    methods = [MIXTURE, *[RECIPE] * (solver == "both"), *_picked("baselines", baselines, BASELINES)]
    methods += _picked("controls", controls, CONTROLS)
    budgets = token_budgets(ks, head)
    given = None if acts is None else _checked(acts, head, len(items), options)
    tried = block_sites(host, list(given) if given and sites is None else sites)
    if given and (absent := [site for site in tried if site not in given]):
        raise ValueError(f"acts lacks sites {listing(absent)}. Capture them, or leave out sites=.")

    if given:
        _check_texts(model, items, given[tried[0]], np.flatnonzero(parts == "train"))

    reading = {name: repr(value) for name, value in options.items() if name != "batch_tokens"}
    if given:
        reading = given[tried[0]].tokenisation | given[tried[0]].origin.data
    settings = {"data": digest([items, codes.tolist(), units.tolist()]), "reading": reading}
    settings |= {"basis": basis, "epochs": epochs, "seed": seed}  # type: ignore[dict-item]
    folder = None if to is None else Path(to).expanduser()
    with nullcontext() if folder is None else opened(folder, model_origin(host)[0], settings) as workspace:
        store = folder and folder / "activations"
        captured = given or capture(model, items, tried, to=store, progress=progress, **options)
        lengths = np.array([_length(item) for item in items])
        fitter = Fitter(captured, head, codes, parts, units, lengths, epochs, seed)
        width = max(
            1, min(_COLUMNS_AT_ONCE // len(classes), _ENTRIES_AT_ONCE // (len(items) * head.shape[1]))
        )
        jobs = [job for method in methods for job in _jobs(method, solver, tried, budgets, head, width)]
        tables, done = [], {}
        marks = {site: digest(captured[site][:64].tensor.numpy()) for site in tried}
        for job in tqdm(jobs, desc="sweep", unit="fit", delay=1, leave=False, disable=not progress):
            method, *how = job
            # Past d_model the mixture is the recipe, so the two share those fits.
            mark = digest([how, version("tokmix-lens"), [marks.get(site) for site in how[1]]])[:12]
            key = f"{MIXTURE if method == RECIPE else method} {how[0]} {mark}"
            compute: Callable[[], pd.DataFrame] = partial(_run, fitter, job)
            if key not in done:
                done[key] = compute() if workspace is None else workspace.kept(key.replace(" ", "-"), compute)
            tables.append(done[key].astype(object).assign(method=method, solver=how[0]))
    return _summary(pd.concat(tables, ignore_index=True), units[parts == "test"], methods)


def token_budgets(ks: Any, head: Unembedding) -> list[int]:
    """Distinct budgets in order, with `"all"` and any larger number as the vocabulary's size."""
    listed = [ks] if isinstance(ks, str) or not isinstance(ks, Iterable) else list(ks)
    if not listed:
        raise ValueError("ks is empty. Give at least one budget, such as ks=[10, 100].")
    size = head.shape[0]
    return sorted({size if k == "all" else min(size, check_count("Each k but 'all'", k)) for k in listed})


def block_sites(host: Host, sites: Iterable[Site] | None) -> list[Site]:
    """Distinct sites in their one spelling; by default every block."""
    return list(dict.fromkeys(parse_sites(host, range(host.n_layers) if sites is None else sites).values()))


def _picked(name: str, wanted: bool | Sequence[str], known: Sequence[str]) -> list[str]:
    if isinstance(wanted, bool):
        return list(known) if wanted else []
    names = [wanted] if isinstance(wanted, str) else list(dict.fromkeys(wanted))
    for each in names:
        check_choice(f"Each of {name}", each, known)
    return names


def _checked(acts: Any, head: Unembedding, n: int, options: dict[str, Any]) -> dict[Site, Activations]:
    if options:
        raise ValueError(
            f"acts are captured already, so {listing(options)} can't act. Drop one or the other."
        )
    listed = list(acts.values()) if isinstance(acts, Mapping) else [acts]
    for each in listed:
        if not isinstance(each, Activations) or len(each) != n:
            raise ValueError(
                f"acts must be what capture gives for these {n} texts, a row each, but has {each!r:.90}."
            )
        check_head(head, each.origin)
    return {each.site: each for each in listed}


def _check_texts(model: Any, items: list[Any], acts: Activations, rows: np.ndarray) -> None:
    """Capture a few texts again. Rows that were made under hooks can't be checked in this way."""
    if acts.origin.data.get("hooks"):
        return
    rows = rows[:: max(1, len(rows) // 4)]
    reading = {name: acts.tokenisation[name] for name in ("pool", "chat", "bos", "max_length")}
    with warnings.catch_warnings(action="ignore"):  # That a text is cut has been said.
        again = capture(model, [items[i] for i in rows], acts.site, progress=False, **reading)
    found, wanted = (
        acts.origin.as_seen(read_rows(each, acts.origin, acts.shape[1], "acts"))
        for each in (acts[rows], again)
    )
    if (found - wanted).norm() > 0.5 * (wanted - wanted.mean(dim=0)).norm() + 1e-3 * wanted.norm():
        raise ValueError(
            "acts are not those of these texts in this order. Capture them again, or leave out acts=."
        )


def _length(item: Any) -> int:
    """In characters, or in tokens if it is a list of ids."""
    if not isinstance(item, str) and item and isinstance(item[0], Mapping):
        return sum(len(message["content"]) for message in item)
    return len(item)


def _jobs(
    method: str, solver: str, sites: list[Site], ks: list[int], head: Unembedding, width: int
) -> Iterator[Job]:
    """Units of work: the method, its solver, and the sites and budgets that are fitted together."""
    together = [sites[start : start + width] for start in range(0, len(sites), width)]
    apart = [[site] for site in sites]
    if method not in BUDGETED:
        runs: Any = [[None]] if method in SITELESS else together if method == "non-negative L1" else apart
        yield from ((method, "", run, []) for run in runs)
        return
    few, many = [k for k in ks if k <= head.shape[1]], [k for k in ks if k > head.shape[1]]
    if few:
        recipe = solver == "paper" or method == RECIPE
        yield from (
            (method, "paper" if recipe else "forward", run, few) for run in (together if recipe else apart)
        )
    if many:
        yield from ((method, "paper", run, many) for run in together)


@torch.no_grad()
def _run(fitter: Fitter, job: Job) -> pd.DataFrame:
    method, solver, sites, ks = job
    with torch.autocast(fitter.head.atoms.device.type, enabled=False):
        return pd.DataFrame(
            fitter.budgeted(method, solver, sites, ks) if ks else fitter.unbudgeted(method, sites),
            dtype=object,
        )


def _summary(fits: pd.DataFrame, units: np.ndarray, methods: list[str]) -> pd.DataFrame:
    fits = fits.astype(
        {"k": "Int64", "n_tokens": "Int64", "site": object, "validation": float, "loss": float}
    )
    fits = fits.assign(order=fits["method"].map(methods.index)).sort_values(
        ["order", "k"], kind="stable", ignore_index=True
    )
    hits = [np.array(list(digits), float) / n for digits, n in zip(fits["hits"], fits["draws"], strict=True)]
    ranked = fits.sort_values(["validation", "loss"], ascending=[False, True], kind="stable")
    best = ranked.drop_duplicates(["method", "k"]).sort_index()
    table = fits[["method", "solver", "k", "n_tokens", "site", "validation"]].copy()
    table.insert(
        1,
        "role",
        [
            ("baseline" if m in BASELINES else "control" if m in CONTROLS else "mixture")
            for m in fits["method"]
        ],
    )
    table[["accuracy", "low", "high"]] = [share_interval(row, units) for row in hits]
    table = table.assign(n_test=len(units), chosen=table.index.isin(best.index), saturates=False)

    def fill(name: str, row: int, interval: tuple[float, ...]) -> None:
        table.loc[row, [name, f"{name}_low", f"{name}_high"]] = interval

    for name in ("retention", "of_dense", "lead"):
        table[[name, f"{name}_low", f"{name}_high"]] = np.nan
    ours, dense = best[best["method"] == MIXTURE], best.index[best["method"] == "linear probe"]
    for method, rows in best.groupby("method"):
        for row, k in rows["k"].items():
            if len(dense):
                fill("of_dense", row, grouped_ratio(hits[row], hits[dense[0]], units))
            if method in (MIXTURE, RECIPE):
                fill("retention", row, grouped_ratio(hits[row], hits[rows.index[-1]], units))
            if method != MIXTURE and method in BUDGETED:
                fill("lead", row, grouped_ratio(hits[ours.index[ours["k"] == k][0]] - hits[row], 1, units))
        if method in (MIXTURE, RECIPE):
            enough = rows["validation"] >= SATURATED * rows["validation"].iloc[-1]
            table.loc[enough.idxmax(), "saturates"] = True
    return table
