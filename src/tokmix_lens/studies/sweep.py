"""Accuracy over layers and token budgets, beside baselines and controls."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from tokmix_lens.activations.rows import Activations, read_rows
from tokmix_lens.capturing.capture import capture, parse_sites, reading_of_options
from tokmix_lens.capturing.packing import ids_as_read
from tokmix_lens.core.checks import check_choice, check_count
from tokmix_lens.core.messages import listing
from tokmix_lens.core.progress import progress_bar
from tokmix_lens.core.site import Site
from tokmix_lens.core.unembedding import Unembedding, check_head
from tokmix_lens.data.labels import number_labels
from tokmix_lens.hooks.hook import Hook
from tokmix_lens.mixture.baselines import BASELINES, CONTROLS, DENSE_PROBE, MIXTURE, NON_NEGATIVE_L1
from tokmix_lens.mixture.paper_recipe import epochs_for
from tokmix_lens.mixture.probe import TokenMixtureProbe
from tokmix_lens.models.attach import host_of
from tokmix_lens.models.hook_registry import attached_hooks_aside
from tokmix_lens.models.hosts.base import Host
from tokmix_lens.models.lm_head import unembedding
from tokmix_lens.models.origins import model_origin
from tokmix_lens.models.tokenising import Texts, checked_items, decoded
from tokmix_lens.stats.splits import partition
from tokmix_lens.studies.study_folder import StudyFolder, digest, opened
from tokmix_lens.studies.sweep_methods import BUDGETED, SITELESS, Fitter
from tokmix_lens.studies.sweep_table import sweep_table

PAPER_KS = (10, 100, 1000, 5000, 30000, "all")
_PAPERS_NAMES = {"linear probe": DENSE_PROBE}
_TEXTS_UNDER_HOOKS = 8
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
    hooks: Sequence[Hook] = (),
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
        ks: Token budgets; `"all"` is the whole vocabulary. Only the recipe fits those above `d_model`.
        groups: As in `find_mixture`.
        sites: By default every block.
        acts: These texts' activations by site, if you have captured them already.
        hooks: Hooks that act while the texts are read. Attached ones don't.
        solver: `"forward"`, `"paper"`, or `"both"` to add the recipe at every K. The `method` is
            `"token mixture"` for the first and `"paper's recipe"` for the second, which also ends the name of
            a control that it fitted.
        baselines: True, False, or some of `"difference in means"`, `"nearest by cosine"`, `"dense probe"`
            (the paper's `"linear probe"`), `"random tokens"`, `"MLP"` and `"non-negative L1"`.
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
        `low` to `high`; its `balanced` accuracy with an interval, and whether that `beats_chance`. Report
        those that are `chosen`: each method and K at its best site on validation. They also have `retention`,
        the share of the accuracy at that method's largest K; `of_dense`, the share of the dense probe's; and
        `lead`, by how much the mixture of that K is ahead; each with an interval. `saturates` marks the
        least K that retains 95% on validation.
    """
    check_choice("solver", solver, ("forward", "paper", "both"))
    check_choice("pool", options.get("pool", "last"), ("last", "mean"))
    host = host_of(model)
    items = checked_items(host, texts)
    classes, codes = number_labels(labels, len(items))
    head = unembedding(model, basis=basis)
    kinds = [MIXTURE, *_picked("baselines", baselines, BASELINES), *_picked("controls", controls, CONTROLS)]
    budgets = token_budgets(ks, head)
    options |= {"hooks": hooks} if hooks else {}
    given = None if acts is None else _checked(acts, head, len(items), options)
    tried = block_sites(host, list(given) if given and sites is None else sites)
    if given and (absent := [site for site in tried if site not in given]):
        raise ValueError(f"acts lacks sites {listing(absent)}. Capture them, or leave out sites=.")
    ids = ids_as_read(
        host, items, reading_of_options(host, _reading_of(given[tried[0]]) if given else options)
    )
    parts, units, _ = partition(decoded(host, items), classes, codes, groups, seed, ids)
    epochs = epochs_for(int((parts == "train").sum())) if epochs is None else epochs
    TokenMixtureProbe(head, epochs=epochs).check_parameters()

    reading = {name: repr(value) for name, value in options.items() if name != "batch_tokens"}
    if options.get("like") is not None:  # Its repr holds local paths.
        reading["like"] = repr(options["like"].tokenisation)
    if given:
        _check_texts(model, items, given[tried[0]], np.flatnonzero(parts == "train"))
        reading = given[tried[0]].tokenisation | given[tried[0]].origin.data
    settings = {"data": digest([items, codes.tolist(), units.tolist()]), "reading": reading}
    settings |= {"basis": basis, "epochs": epochs, "seed": seed}  # type: ignore[dict-item]
    folder = None if to is None else Path(to).expanduser()
    with nullcontext() if folder is None else opened(folder, model_origin(host)[0], settings) as workspace:
        if workspace is not None and hooks:
            _check_hooks(workspace, model, items, options)
        store = folder and folder / "activations"
        captured = given or capture(model, items, tried, to=store, progress=progress, **options)
        lengths = np.array([_length(item) for item in items])
        fitter = Fitter(captured, head, codes, parts, units, lengths, epochs, seed)
        width = max(
            1, min(_COLUMNS_AT_ONCE // len(classes), _ENTRIES_AT_ONCE // (len(items) * head.shape[1]))
        )
        jobs = [job for kind in kinds for job in _jobs(kind, solver, tried, budgets, head, width)]
        tables = []
        marks = {site: digest(captured[site][:64].tensor.numpy()) for site in tried}
        for job in progress_bar(jobs, "sweep", progress):
            kind, *how = job
            mark = digest([how, version("tokmix-lens"), [marks.get(site) for site in how[1]]])[:12]
            key, compute = f"{kind} {how[0]} {mark}".replace(" ", "-"), partial(_run, fitter, job)
            fits = compute() if workspace is None else workspace.kept(key, compute)
            tables.append(fits.astype(object).assign(kind=kind, solver=how[0]))
    test = parts == "test"
    return sweep_table(pd.concat(tables, ignore_index=True), codes[test], units[test], kinds)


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
    given = [wanted] if isinstance(wanted, str) else wanted
    names = list(dict.fromkeys(_PAPERS_NAMES.get(each, each) for each in given))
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


def _reading_of(acts: Activations) -> dict[str, Any]:
    """The options with which `capture` reads texts as it read these."""
    names = ("pool", "chat", "bos", "max_length", "pack")
    return {name: acts.tokenisation[name] for name in names if name in acts.tokenisation}


def _check_hooks(workspace: StudyFolder, model: Any, items: list[Any], options: dict[str, Any]) -> None:
    """Refuse a folder that was filled under other hooks. Names may be equal, so compare what they do."""
    few = items[:: max(1, len(items) // _TEXTS_UNDER_HOOKS)]
    with warnings.catch_warnings(action="ignore"):  # That a text is cut will be said.
        hooked, plain = (
            capture(model, few, "final", progress=False, **options | change).tensor.numpy()
            for change in ({}, {"hooks": ()})
        )
    was = workspace.kept("under-hooks", lambda: pd.DataFrame({"value": hooked.ravel().tolist()}))
    allowed = 0.02 * np.linalg.norm(hooked - plain) + 1e-5 * np.linalg.norm(hooked)
    if np.linalg.norm(was["value"].to_numpy() - hooked.ravel()) > allowed:
        raise FileExistsError(
            f"{workspace.folder} holds a study under other hooks. Repeat its hooks, or choose another folder."
        )


def _check_texts(model: Any, items: list[Any], acts: Activations, rows: np.ndarray) -> None:
    """Capture a few texts again. Rows that were made under hooks can't be checked in this way."""
    if acts.origin.data.get("hooks"):
        return
    rows = rows[:: max(1, len(rows) // 4)]
    with warnings.catch_warnings(action="ignore"):  # That a text is cut has been said.
        again = capture(model, [items[i] for i in rows], acts.site, progress=False, **_reading_of(acts))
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
        contents = [message["content"] for message in item]
        return sum(len(c) if isinstance(c, str) else sum(len(part["text"]) for part in c) for c in contents)
    return len(item)


def _jobs(
    method: str, solver: str, sites: list[Site], ks: list[int], head: Unembedding, width: int
) -> Iterator[Job]:
    """Units of work: the method, its solver, and the sites and budgets that are fitted together."""
    together = [sites[start : start + width] for start in range(0, len(sites), width)]
    apart = [[site] for site in sites]
    if method not in BUDGETED:
        runs: Any = [[None]] if method in SITELESS else together if method == NON_NEGATIVE_L1 else apart
        yield from ((method, "", run, []) for run in runs)
        return
    few, many = [k for k in ks if k <= head.shape[1]], [k for k in ks if k > head.shape[1]]
    if few and solver != "paper":
        yield from ((method, "forward", run, few) for run in apart)
    if few and (solver == "paper" or (solver == "both" and method == MIXTURE)):
        yield from ((method, "paper", run, few) for run in together)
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
