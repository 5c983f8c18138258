"""The ConCA paper's tables and ablation grid, in a folder where a stopped run goes on."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from tokmix_lens import evals
from tokmix_lens.activations.rows import Activations
from tokmix_lens.capturing.capture import capture, stream
from tokmix_lens.capturing.packing import open_corpus
from tokmix_lens.conca.config import ConCAConfig
from tokmix_lens.conca.controls import NAMES, controls
from tokmix_lens.conca.trainer import train_conca
from tokmix_lens.core import saving, torchrun
from tokmix_lens.core.checks import check_choice, check_count
from tokmix_lens.core.progress import progress_bar
from tokmix_lens.core.table_files import save_tables
from tokmix_lens.core.table_kinds import of_kind
from tokmix_lens.data.corpus import Corpus
from tokmix_lens.data.tasks import named_tasks
from tokmix_lens.data.word_pairs import read_pairs
from tokmix_lens.evals.item_scores import by_item, summarised
from tokmix_lens.models.attach import host_of
from tokmix_lens.models.hook_registry import attached_hooks_aside
from tokmix_lens.models.lm_head import unembedding
from tokmix_lens.models.origins import site_origins
from tokmix_lens.papers.synthetic_graph import synthetic_graph
from tokmix_lens.saes.adapter import SAEDictionary
from tokmix_lens.saes.train_sae import train_sae
from tokmix_lens.stats.task_splits import split_task
from tokmix_lens.studies.compare import Bench
from tokmix_lens.studies.study_folder import StudyFolder, digest, opened
from tokmix_lens.studies.verdicts import judged

PARTS = ("tables", "diagnostics", "synthetic", "ablation")
_EVALUATION_TEXTS = 200
_HASHED_TEXTS = 20_000
_VARIANTS = ("layer", "group", "batch")
_RIVALS = ("topk", "batchtopk", "p_anneal")


@dataclass(frozen=True)
class Scale:
    """How large a reproduction is."""

    width: int
    steps: int
    batch_size: int
    lr: float
    max_tokens: int
    max_length: int
    seeds: int
    task_rows: int
    """The most rows of each task to train on, and to test on."""
    ablation_steps: int
    alphas: tuple[float, ...]
    settle: bool = False
    """Give the paper's ConCAs a falling rate and averaged weights. A short run's higher rate needs them."""


SCALES = {
    "paper": Scale(
        32768,
        20000,
        10000,
        1e-4,
        200_000_000,
        1024,
        3,
        1024,
        20000,
        (1e-1, 5e-2, 1e-2, 5e-3, 1e-3, 5e-4, 1e-4, 5e-5),
    ),
    "small": Scale(2048, 1200, 1024, 1e-3, 1_250_000, 128, 1, 128, 300, (1e-1, 1e-4), settle=True),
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
    with opened(Path(out).expanduser(), origin, settings) as workspace:
        job = _Reproduction(
            model,
            source,
            workspace,
            size,
            texts[:_EVALUATION_TEXTS],
            given["pairs"],
            given["tasks"],
            live,
            progress,
        )
        for part in parts:
            made = getattr(job, part)()
            save_tables(workspace.folder, made)
            tables |= made
    return tables


@dataclass
class _Reproduction:
    """A method for each part."""

    model: Any
    corpus: Corpus
    workspace: StudyFolder
    size: Scale
    texts: list[Any]
    pairs: pd.DataFrame
    tasks: Any
    live: bool
    progress: bool

    def tables(self) -> dict[str, pd.DataFrame]:
        """Figures 3, 4, 5, 17 and 18 and table 5, with our own default beside the paper's variants."""
        makers: dict[str, Callable[[int], Any]] = {
            f"conca-{norm}": partial(self._conca, f"conca-{norm}", self._paper(norm=norm))
            for norm in _VARIANTS
        }
        default = ConCAConfig(width=self.size.width, steps=self.size.steps, batch_size=self.size.batch_size)
        makers |= {"conca-default": partial(self._conca, "conca-default", default)} | {
            kind: partial(self._sae, kind) for kind in _RIVALS
        }
        added = list(NAMES)
        makers |= {name: partial(self._control, name) for name in added}
        found, curves = [], []
        for seed in range(self.size.seeds):
            for name in progress_bar(makers, f"seed {seed}", self.progress):
                found.append(
                    self.workspace.kept(f"{name}-{seed}", partial(self._scores, name, makers[name], seed))
                )
                if name not in added:
                    curve = self.workspace.kept(f"{name}-{seed}-curve", partial(_history, makers[name], seed))
                    curves.append(curve.assign(dictionary=name, seed=seed))
        # Seeds are averaged within each item. `by_seed` shows how they differ.
        keys = ["dictionary", "metric", "item", "part"]
        items = pd.concat(found).groupby(keys, sort=False, as_index=False).mean()
        by_seed = pd.concat(
            [summarised(table).assign(seed=i // len(makers)) for i, table in enumerate(found)]
        )
        table = judged(items, {name: added for name in makers if name not in added})
        training = of_kind("training", pd.concat(curves))
        return {"comparison": table, "by_seed": by_seed, "items": by_item(items), "curves": training}

    def diagnostics(self) -> dict[str, pd.DataFrame]:
        """Figures 15 and 16."""
        return {
            "diversity": evals.diversity(unembedding(self.model, basis="raw")),
            "sufficiency": evals.sufficiency(self._concepts, detail=True),
        }

    def synthetic(self) -> dict[str, pd.DataFrame]:
        """Appendix M."""
        compute = partial(synthetic_graph, steps=min(1000, self.size.steps), progress=self.progress)
        return {"synthetic": of_kind("comparison", self.workspace.kept("synthetic", compute))}

    def ablation(self) -> dict[str, pd.DataFrame]:
        """Figure 2's grid, and table 3's true exponential."""
        size, norms = self.size, [{"norm": norm} for norm in ("layer", "batch", "dropout")]
        norms += [{"norm": "group", "groups": groups} for groups in (4, 8, 16, 32)]  # type: ignore[dict-item]
        grid = [
            norm | {"surrogate": g, "alpha": alpha}
            for norm in norms
            for g in ("softplus", "elu", "selu")
            for alpha in size.alphas
        ]
        grid += [
            {"norm": "layer", "surrogate": "exp", "alpha": 1e-4, "clip": clip} for clip in (20, 30, 40, 50)
        ]
        cells = [cell | {"seed": seed} for cell in grid for seed in range(size.seeds)]
        tables = [
            self.workspace.kept(
                "-".join(map(str, ["ablation", *cell.values()])), partial(self._cell, cell)
            ).assign(**cell)
            for cell in progress_bar(cells, "ablation", self.progress)
        ]
        return {"ablation": of_kind("ablation", pd.concat(tables, ignore_index=True))}

    @cached_property
    def _data(self) -> Any:
        reading: dict[str, Any] = {"max_tokens": self.size.max_tokens, "max_length": self.size.max_length}
        corpus = self.corpus.after(_EVALUATION_TEXTS)
        if self.live:
            return stream(self.model, corpus, "final", **reading)
        return capture(
            self.model,
            corpus,
            "final",
            pool="tokens",
            to=self.workspace.folder / "activations",
            progress=self.progress,
            **reading,
        )

    @cached_property
    def _bench(self) -> Bench:
        sizes: dict[str, Any] = {"n_train": self.size.task_rows, "n_test": self.size.task_rows}
        return Bench(
            self.model,
            "final",
            True,
            self.size.max_length,
            self.texts,
            self.pairs,
            self.tasks,
            None,
            10_000,
            0,
            self.progress,
            **sizes,
        )

    @cached_property
    def _concepts(self) -> list[evals.ConceptRows]:
        return evals.capture_pairs(self.model, self.pairs, site="final", progress=self.progress)

    @cached_property
    def _rows(self) -> Any:
        reading: dict[str, Any] = {
            "max_length": self.size.max_length,
            "max_tokens": 10_000,
            "progress": False,
        }
        return capture(self.model, self.texts, "final", pool="tokens", pack="split", **reading)

    def _paper(self, **changes: Any) -> ConCAConfig:
        size = self.size
        sized = {"width": size.width, "steps": size.steps, "batch_size": size.batch_size, "lr": size.lr}
        sized |= {"decay": size.settle, "average": size.settle}
        return ConCAConfig.paper(**sized | {"warmup": min(200, size.steps // 10)} | changes)

    def _conca(self, name: str, config: ConCAConfig, seed: int) -> Any:
        folder = self.workspace.folder / "dictionaries" / f"{name}-{seed}"
        return _whole(
            train_conca(
                self._data,
                replace(config, seed=seed),
                to=folder,
                eval_every=max(1, config.steps // 20),
                progress=self.progress,
            )
        )

    def _sae(self, kind: str, seed: int) -> Any:
        folder, size = self.workspace.folder / "dictionaries" / f"{kind}-{seed}", self.size
        if not (folder / saving.MANIFEST).exists():
            options: dict[str, Any] = (
                {"l1_coefficient": 0.1, "l1_warm_up_steps": min(400, size.steps // 10)}
                if kind == "p_anneal"
                else {}
            )
            options |= {
                name: getattr(self._paper(), name)
                for name in ("width", "steps", "batch_size", "lr", "warmup")
            }
            _whole(
                train_sae(
                    self._data,
                    kind,
                    seed=seed,
                    eval_every=max(1, size.steps // 20),
                    progress=self.progress,
                    **options,
                )
            ).save(folder)
        return SAEDictionary.from_saved(saving.read(folder, "sae")).to(torchrun.default_device())

    def _control(self, name: str, seed: int) -> Any:
        return controls(self._data, self.size.width, seed=seed)[name].to(torchrun.default_device())

    def _scores(self, name: str, make: Callable[[int], Any], seed: int) -> pd.DataFrame:
        return self._bench.scores({name: make(seed)})

    def _cell(self, cell: dict[str, Any]) -> pd.DataFrame:
        steps = self.size.ablation_steps
        config = self._paper(steps=steps, warmup=min(200, steps // 10), **cell)
        try:
            conca = _whole(train_conca(self._data, config, eval_every=steps, progress=False))
        except FloatingPointError:
            return pd.DataFrame({"metric": ["diverged"], "value": [1.0]})
        concepts, rows = self._concepts, self._rows
        if clip := cell.get("clip"):  # The paper's toy setting clamps the rows that it is scored on, too.
            concepts = [
                c._replace(source=_clipped(c.source, clip), target=_clipped(c.target, clip)) for c in concepts
            ]
            rows = _clipped(rows, clip)
        return pd.concat(
            [
                evals.pair_auc(conca, concepts),
                *(evals.mpc(conca, concepts, exponentiate=e) for e in (True, False)),
                evals.reconstruction(conca, rows),
            ]
        )


def _whole(dictionary: Any) -> Any:
    """A trainer that is interrupted returns what it has, which must not be scored as if finished."""
    if not dictionary.finished:
        raise KeyboardInterrupt
    return dictionary


def _history(make: Callable[[int], Any], seed: int) -> pd.DataFrame:
    return make(seed).history


def _clipped(acts: Any, limit: float) -> Activations:
    return Activations(acts.tensor.clamp(-limit, limit), acts.origin, acts.pool, acts.rows)
