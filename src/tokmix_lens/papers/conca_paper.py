"""Reproduce the ConCA paper at a chosen scale, in a folder where a stopped run goes on."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import pandas as pd

from tokmix_lens.capturing.packing import open_corpus
from tokmix_lens.conca.config import ConCAConfig
from tokmix_lens.core import torchrun
from tokmix_lens.core.checks import check_choice, check_count
from tokmix_lens.core.save_table import save_tables
from tokmix_lens.data.tasks import named_tasks
from tokmix_lens.data.word_pairs import read_pairs
from tokmix_lens.models.attach import host_of
from tokmix_lens.models.hook_registry import attached_hooks_aside
from tokmix_lens.models.measure_origin import site_origins
from tokmix_lens.papers.conca_experiments import Experiments, Scale
from tokmix_lens.stats.task_splits import split_task
from tokmix_lens.studies.compare import BenchData
from tokmix_lens.studies.study_folder import digest, opened

PARTS = ("tables", "diagnostics", "synthetic", "ablation")
_EVALUATION_TEXTS = 200
_HASHED_TEXTS = 20_000
SCALES = {
    "paper": Scale(),
    "small": Scale(
        width=2048,
        steps=1200,
        batch_size=1024,
        lr=1e-3,
        max_tokens=1_250_000,
        max_length=128,
        seeds=1,
        task_rows=128,
        ablation_steps=300,
        alphas=(1e-1, 1e-4),
        settle=True,
    ),
}


@attached_hooks_aside()
def reproduce_conca(
    model: Any,
    corpus: Any,
    out: str | os.PathLike[str],
    *,
    scale: str = "small",
    parts: Sequence[str] = PARTS,
    pairs: Any = None,
    tasks: Any = None,
    live: bool = False,
    text: str | None = None,
    encoding: str = "utf-8-sig",
    progress: bool = True,
    **changes: Any,
) -> dict[str, pd.DataFrame]:
    """Train the paper's dictionaries on a model's final state, and evaluate them beside the controls.

    Each table is returned, and written to `out` as CSV and JSON. The same call again goes on from what is
    there.

    Args:
        model: A model from any host, with raw weights.
        corpus: As in `capture`. Its first 200 documents are for evaluation alone.
        out: The folder for activations, dictionaries and tables.
        scale: `"paper"` or `"small"`.
        parts: Some of `"tables"`, `"diagnostics"`, `"synthetic"` and `"ablation"`.
        pairs: As in `compare`. The paper's main figures use the 27 concepts of Park et al.
        tasks: As in `compare`. The paper's are `sae_probes_tasks()`.
        live: Run the model again for each dictionary, in place of storing its activations.
        text: As in `capture`.
        encoding: As in `compare`.
        progress: Show bars.
        **changes: Fields of the scale to change, such as `width=1024`.
    """
    check_choice("scale", scale, tuple(SCALES))
    parts = [parts] if isinstance(parts, str) else parts
    for part in parts:
        check_choice("parts", part, PARTS)
    if torchrun.join().size > 1:
        raise ValueError(
            "A reproduction runs in one process, since SAE-Lens's trainer does. Start it without torchrun."
        )
    host, size = host_of(model), replace(SCALES[scale], **changes)
    for name, value in asdict(size).items():
        if name not in ("lr", "alphas", "settle"):
            check_count(name, value)
    size = replace(size, max_length=min(size.max_length, host.n_ctx or size.max_length))
    source = open_corpus(host, corpus, text, encoding, True)
    if not source.repeatable:
        raise ValueError(
            "The corpus is read more than once, and a generator can't be. Pass a list, a file or a data set."
        )
    origin, texts = site_origins(host, ["final"])["final"], list(islice(source, _HASHED_TEXTS))
    if origin.processing != "raw":
        raise ValueError(
            "The paper uses raw weights, and this model's are processed. Load it with load_model."
        )
    if len(texts) <= _EVALUATION_TEXTS:
        raise ValueError(
            f"The corpus needs more than its {_EVALUATION_TEXTS} documents for evaluation, but has "
            f"{len(texts)}."
        )
    given = {"corpus": texts, "pairs": read_pairs(pairs, encoding=encoding), "tasks": named_tasks(tasks)}
    # A mistake must come out before the folder is tied to these settings.
    ConCAConfig(
        objective="surrogate", width=size.width, lr=size.lr, norm="group", groups=32, alpha=min(size.alphas)
    )
    for name, task in given["tasks"].items():
        with warnings.catch_warnings(action="ignore"):  # They come again when the tasks are captured.
            split_task(name, task, size.task_rows, size.task_rows, 0)
    settings = asdict(size) | {name: digest(value) for name, value in given.items()} | {"live": live}
    tables: dict[str, pd.DataFrame] = {}
    inputs = BenchData(texts[:_EVALUATION_TEXTS], given["pairs"], given["tasks"])
    with opened(out, origin, settings) as study:
        training = source.after(_EVALUATION_TEXTS)
        experiments = Experiments(model, training, inputs, study, size, live=live, progress=progress)
        for part in parts:
            made = getattr(experiments, part)()
            save_tables(study.folder, made)
            tables |= made
    return tables
