"""The Token-Mixture paper's experiments on one model."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tokmix_lens.activations.rows import Activations
from tokmix_lens.capturing.capture import capture, reading_of_options
from tokmix_lens.capturing.packing import ids_as_read
from tokmix_lens.core.checks import check_count
from tokmix_lens.core.messages import listing
from tokmix_lens.core.progress import progress_bar
from tokmix_lens.core.site import Site, parse_site
from tokmix_lens.core.table_files import save_tables
from tokmix_lens.core.table_kinds import Kind, of_kind
from tokmix_lens.core.unembedding import Unembedding
from tokmix_lens.data.labels import number_labels
from tokmix_lens.data.tasks import named_tasks
from tokmix_lens.dictionaries.dictionary import Dictionary
from tokmix_lens.mixture.baselines import SOLVERS
from tokmix_lens.mixture.paper_recipe import epochs_for
from tokmix_lens.mixture.probe import TokenMixtureProbe
from tokmix_lens.models.attach import host_of
from tokmix_lens.models.hook_registry import attached_hooks_aside
from tokmix_lens.models.lm_head import unembedding
from tokmix_lens.models.origins import model_origin
from tokmix_lens.papers.brain.alignment import brain_alignment
from tokmix_lens.papers.brain.fmri_files import Brain
from tokmix_lens.stats.splits import partition, subsample
from tokmix_lens.studies.feature_alignment import feature_alignment
from tokmix_lens.studies.study_folder import StudyFolder, digest, opened
from tokmix_lens.studies.sweep import PAPER_KS, block_sites, sweep, token_budgets
from tokmix_lens.studies.token_checks import knock_out, refitted, stability, token_overlap

_K = 100  # The paper reads, knocks out and compares tokens at this budget.


@attached_hooks_aside()
def reproduce_token_mixture(
    model: Any,
    tasks: Any,
    out: str | os.PathLike[str],
    *,
    brain: Brain | None = None,
    dictionary: Dictionary | None = None,
    ks: Iterable[int | str] = PAPER_KS,
    sites: Iterable[Site] | None = None,
    max_rows: int | None = None,
    max_length: int = 512,
    chat: bool | None = None,
    draws: int = 99,
    seed: int = 0,
    progress: bool = True,
) -> dict[str, pd.DataFrame]:
    """Run the paper's experiments in the raw basis, with both solvers, and save each table.

    Args:
        model: A model whose weights are not processed.
        tasks: Labelled files or tables, such as `paper_task` gives: one, a list, or a dict by name.
        out: The folder for everything. A run that was stopped there goes on.
        brain: For the fMRI experiment.
        dictionary: For the alignment with its features, at its site.
        ks: As in `sweep`.
        sites: By default every block.
        max_rows: Subsample each task to about so many rows, with groups whole.
        max_length: The most tokens of a text. A longer one loses its end, as in the paper.
        chat: Use the chat template. By default, if the model has one.
        draws: For each null that needs a refit or a shuffle.
        seed: Fixes every split and draw.
        progress: Show progress bars.

    Returns:
        `sweep`, `tokens`, `knock_out`, `stability` and, given what they need, `overlap`, `alignment` and
        `brain`.
    """
    host, folder = host_of(model), Path(out).expanduser()
    head, tried = unembedding(model, basis="raw"), block_sites(host, sites)
    budgets, limit = token_budgets(ks, head), max_rows and check_count("max_rows", max_rows)
    if check_count("draws", draws) < 5:
        raise ValueError(f"draws must be at least 5 to give a z-score, but is {draws}.")
    extra = []
    if dictionary is not None:
        dictionary.check(model)
        extra = [parse_site(dictionary.site, host.n_layers)]
    chat = bool(getattr(host.tokenizer, "chat_template", None)) if chat is None else chat
    reading: dict[str, Any] = {"chat": chat, "max_length": min(max_length, host.n_ctx or max_length)}
    settings = reading | {"ks": budgets, "sites": tried, "max_rows": limit, "draws": draws, "seed": seed}
    reading["pack"] = "cut"  # The paper keeps a long text's start.
    read = partial(ids_as_read, host, reading=reading_of_options(host, reading))
    tables = {name: _prepared(name, task, limit, seed, read) for name, task in named_tasks(tasks).items()}
    if not tables:
        raise ValueError("There are no tasks. Pass at least one labelled file or table.")
    found: dict[Kind, list[pd.DataFrame]] = {}
    probes: dict[str, dict[str, TokenMixtureProbe]] = {solver: {} for solver in SOLVERS}

    def keep(name: Kind, table: pd.DataFrame, **first: Any) -> None:
        found.setdefault(name, []).append(pd.concat([pd.DataFrame(first, table.index), table], axis=1))

    with opened(folder, model_origin(host)[0], settings) as workspace:
        for name, data in progress_bar(tables.items(), "tasks", progress):
            key = f"{re.sub(r'[^A-Za-z0-9]+', '-', str(name))[:40]}-{digest([str(name), data])[:8]}"
            store, every = folder / "activations" / key, list(dict.fromkeys(tried + extra))
            acts = capture(model, data["text"], every, to=store, progress=progress, **reading)
            options: dict[str, Any] = {
                "epochs": epochs_for(int((data["part"] == "train").sum())),
                "seed": seed,
            }
            swept = sweep(
                model,
                data["text"],
                data["label"],
                budgets,
                groups=data["group"],
                sites=tried,
                acts=acts,
                solver="both",
                basis="raw",
                to=folder / "sweeps" / key,
                progress=progress,
                **options,
            )
            keep("sweep", swept, task=name)
            for solver, method in SOLVERS.items():
                chosen = swept[swept["chosen"] & (swept["method"] == method)]
                if chosen.empty:  # Every budget is above d_model, where only the recipe goes.
                    continue
                best = chosen.loc[(chosen["k"] - _K).abs().idxmin()]
                probe = TokenMixtureProbe(head, int(best["k"]), solver=solver, **options)
                checks = _token_tables(
                    workspace, f"{key}-{solver}", probe, acts[best["site"]], data, progress
                )
                if dictionary is not None:
                    measure = partial(
                        _alignment, head, probe, dictionary, acts[extra[0]], data, draws, progress
                    )
                    checks["alignment"] = workspace.kept(f"{key}-{solver}-{_mark(dictionary)}", measure)
                for table, rows in checks.items():
                    keep(
                        table,
                        rows,
                        task=name,
                        solver=solver,
                        k=probe.k,
                        site=extra[0] if table == "alignment" else probe.site_,
                    )
                train, random = (
                    (data["part"] == "train").to_numpy(),
                    np.random.default_rng([seed, len(probes[solver])]),
                )
                probes[solver][name] = refitted(
                    probe, acts[best["site"]][train], data["label"][train], random
                )
        for solver in SOLVERS:
            if len(probes[solver]) > 1:
                keep("overlap", token_overlap(probes[solver]), solver=solver)
            if brain is not None:
                options = reading | {
                    "solver": solver,
                    "basis": "raw",
                    "draws": draws,
                    "seed": seed,
                    "sites": tried,
                }
                measure = partial(brain_alignment, model, brain, progress=progress, **options)
                keep("brain", workspace.kept(f"brain-{solver}-{_mark(brain)}", measure), solver=solver)
        results: dict[str, pd.DataFrame] = {
            kind: of_kind(kind, pd.concat(parts, ignore_index=True)) for kind, parts in found.items()
        }
        save_tables(folder, results)
    return results


def _prepared(
    name: str, task: Any, max_rows: int | None, seed: int, read: Callable[[list[Any]], Any]
) -> pd.DataFrame:
    """A task's rows with their part, checked before any is captured."""
    if not isinstance(task, pd.DataFrame) or not {"text", "label"} <= set(task.columns):
        found = listing(task.columns) if isinstance(task, pd.DataFrame) else type(task).__name__
        raise ValueError(f"Task {name!r} must be a file or a DataFrame with text and label, but has {found}.")
    number_labels(task["label"], len(task))
    data = subsample(task.assign(group=task.get("group", range(len(task)))), max_rows, seed)[
        ["text", "label", "group"]
    ]
    data = data.assign(label=data["label"].astype(str))
    texts = data["text"].tolist()
    split = partition(texts, *number_labels(data["label"], len(data)), data["group"], seed, read(texts))
    # From here on a group also holds the texts that are nearly equal to its own.
    return data.assign(part=split.parts, group=split.clusters if split.n_joined else data["group"])


def _token_tables(
    workspace: StudyFolder,
    key: str,
    probe: TokenMixtureProbe,
    acts: Activations,
    data: pd.DataFrame,
    progress: bool,
) -> dict[Kind, pd.DataFrame]:
    """Fit the probe that the sweep chose, and check its tokens."""
    train, test = (data["part"].to_numpy() == part for part in ("train", "test"))
    probe.fit(acts[train], data["label"][train])

    def knocked() -> pd.DataFrame:
        options: dict[str, Any] = {"groups": data["group"][test], "seed": probe.seed}
        tables = [
            knock_out(probe, acts[test], data["label"][test], keep_mean=keep, **options).assign(
                keep_mean=keep
            )
            for keep in (True, False)
        ]
        return pd.concat(tables, ignore_index=True)

    stable = partial(
        stability,
        probe,
        acts,
        data["label"],
        groups=data["group"],
        draws=5,
        seed=probe.seed,
        progress=progress,
    )
    return {
        "tokens": probe.tokens_.drop(columns="bytes"),
        "knock_out": workspace.kept(f"{key}-knock-out", knocked),
        "stability": workspace.kept(f"{key}-stability", stable),
    }


def _alignment(
    head: Unembedding,
    like: TokenMixtureProbe,
    dictionary: Dictionary,
    acts: Activations,
    data: pd.DataFrame,
    draws: int,
    progress: bool,
) -> pd.DataFrame:
    train = data["part"].to_numpy() == "train"
    rows, labels = acts[train], data["label"][train]
    probe = TokenMixtureProbe(head, like.k, solver=like.solver, epochs=like.epochs, seed=like.seed).fit(
        rows, labels
    )
    options: dict[str, Any] = {
        "groups": data["group"][train],
        "shuffles": draws,
        "seed": like.seed,
        "progress": progress,
    }
    return feature_alignment(probe, dictionary, rows, labels, **options)


def _mark(source: Brain | Dictionary) -> str:
    """Tells one input from another, so that no result is kept for the wrong one."""
    parts: Mapping[str, Any] = (
        vars(source)
        if isinstance(source, Brain)
        else {"decoder": source.decoder.detach().float().cpu().numpy()}
    )
    return digest(parts)[:12]
