"""The ConCA paper's experiments: the dictionaries that each trains, and the tables that it gives."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import pandas as pd

from tokmix_lens import evals
from tokmix_lens.activations.rows import Activations
from tokmix_lens.capturing.capture import capture_sites, stream
from tokmix_lens.conca.config import ConCAConfig
from tokmix_lens.conca.controls import NAMES, controls
from tokmix_lens.conca.trainer import train_conca
from tokmix_lens.core import saving, torchrun
from tokmix_lens.core.progress import progress_bar
from tokmix_lens.core.reading import Reading
from tokmix_lens.core.table_kinds import of_kind
from tokmix_lens.data.corpus import Corpus
from tokmix_lens.evals.item_scores import by_item, summarised
from tokmix_lens.models.lm_head import unembedding
from tokmix_lens.papers.synthetic_graph import finished, synthetic_graph
from tokmix_lens.saes.sae_dictionary import SAEDictionary
from tokmix_lens.saes.train_sae import train_sae
from tokmix_lens.studies.compare import Bench, BenchData
from tokmix_lens.studies.study_folder import StudyFolder
from tokmix_lens.studies.verdicts import judged

_SCORED_TOKENS = 10_000
_NORMS = ("layer", "group", "batch")
_SAES = ("topk", "batchtopk", "p_anneal")


@dataclass(frozen=True, kw_only=True)
class Scale:
    """How large a reproduction is. The defaults are the paper's."""

    width: int = 32768
    steps: int = 20000
    batch_size: int = 10000
    lr: float = 1e-4
    max_tokens: int = 200_000_000
    max_length: int = 1024
    seeds: int = 3
    task_rows: int = 1024
    """The most rows of each task to train on, and to test on."""
    ablation_steps: int = 20000
    alphas: tuple[float, ...] = (1e-1, 5e-2, 1e-2, 5e-3, 1e-3, 5e-4, 1e-4, 5e-5)
    settle: bool = False
    """Give the paper's ConCAs a falling rate and averaged weights. A short run's higher rate needs them."""


@dataclass
class Experiments:
    """A public method for each part. Dictionaries are trained on `corpus`, and judged on `inputs`."""

    model: Any
    corpus: Corpus
    inputs: BenchData
    study: StudyFolder
    size: Scale
    live: bool
    progress: bool

    def tables(self) -> dict[str, pd.DataFrame]:
        """Figures 3, 4, 5, 17 and 18 and table 5, with our own default beside the paper's variants."""
        trained = [*self._configs, *_SAES]
        found, by_seed, curves = [], [], []
        for seed in range(self.size.seeds):
            for name in progress_bar([*trained, *NAMES], f"seed {seed}", self.progress):
                found.append(self.study.kept(f"{name}-{seed}", self._scores, name, seed))
                by_seed.append(summarised(found[-1]).assign(seed=seed))
                if name in trained:
                    curve = self.study.kept(f"{name}-{seed}-curve", self._history, name, seed)
                    curves.append(curve.assign(dictionary=name, seed=seed))
        # Seeds are averaged within each item. `by_seed` shows how they differ.
        keys = ["dictionary", "metric", "item", "part"]
        items = pd.concat(found).groupby(keys, sort=False, as_index=False).mean()
        return {
            "comparison": judged(items, dict.fromkeys(trained, NAMES)),
            "by_seed": pd.concat(by_seed),
            "items": by_item(items),
            "curves": of_kind("training", pd.concat(curves)),
        }

    def diagnostics(self) -> dict[str, pd.DataFrame]:
        """Figures 15 and 16."""
        return {
            "diversity": evals.diversity(unembedding(self.model, basis="raw")),
            "sufficiency": evals.sufficiency(self._concepts, detail=True),
        }

    def synthetic(self) -> dict[str, pd.DataFrame]:
        """Appendix M."""
        steps = min(1000, self.size.steps)
        table = self.study.kept("synthetic", synthetic_graph, steps=steps, progress=self.progress)
        return {"synthetic": of_kind("comparison", table)}

    def ablation(self) -> dict[str, pd.DataFrame]:
        """Figure 2's grid, and table 3's true exponential."""
        norms: list[dict[str, Any]] = [{"norm": norm} for norm in ("layer", "batch", "dropout")]
        norms += [{"norm": "group", "groups": groups} for groups in (4, 8, 16, 32)]
        grid = [
            norm | {"surrogate": surrogate, "alpha": alpha}
            for norm, surrogate, alpha in product(norms, ("softplus", "elu", "selu"), self.size.alphas)
        ]
        exponential = {"norm": "layer", "surrogate": "exp", "alpha": 1e-4}
        grid += [exponential | {"clip": clip} for clip in (20, 30, 40, 50)]
        cells = [cell | {"seed": seed} for cell in grid for seed in range(self.size.seeds)]
        tables = []
        for cell in progress_bar(cells, "ablation", self.progress):
            name = "-".join(map(str, ["ablation", *cell.values()]))
            tables.append(self.study.kept(name, self._cell, cell).assign(**cell))
        return {"ablation": of_kind("ablation", pd.concat(tables, ignore_index=True))}

    def _reading(self, max_tokens: int) -> Reading:
        return Reading(pool="tokens", max_length=self.size.max_length, max_tokens=max_tokens)

    @cached_property
    def _training_rows(self) -> Any:
        model, size = self.model, self.size
        if self.live:
            return stream(model, self.corpus, "final", max_tokens=size.max_tokens, max_length=size.max_length)
        reading, store = self._reading(size.max_tokens), self.study.folder / "activations"
        return capture_sites(model, self.corpus, "final", reading, to=store, progress=self.progress)["final"]

    @cached_property
    def _scored_rows(self) -> Activations:
        texts, reading = list(self.inputs.texts), self._reading(_SCORED_TOKENS)
        return capture_sites(self.model, texts, "final", reading)["final"]

    @cached_property
    def _bench(self) -> Bench:
        sizes: dict[str, Any] = {"n_train": self.size.task_rows, "n_test": self.size.task_rows}
        reading = self._reading(_SCORED_TOKENS)
        return Bench(self.model, "final", reading, self.inputs, progress=self.progress, **sizes)

    @cached_property
    def _concepts(self) -> list[evals.ConceptRows]:
        return evals.capture_pairs(self.model, self.inputs.pairs, site="final", progress=self.progress)

    @cached_property
    def _configs(self) -> dict[str, ConCAConfig]:
        size = self.size
        papers = {f"conca-{norm}": self._paper_config(size.steps, norm=norm) for norm in _NORMS}
        ours = ConCAConfig(width=size.width, steps=size.steps, batch_size=size.batch_size)
        return papers | {"conca-default": ours}

    def _schedule(self, steps: int) -> dict[str, Any]:
        """The settings that the paper's ConCAs and SAEs share."""
        sized = {"width": self.size.width, "batch_size": self.size.batch_size, "lr": self.size.lr}
        return sized | {"steps": steps, "warmup": min(200, steps // 10)}

    def _paper_config(self, steps: int, **changes: Any) -> ConCAConfig:
        settle = self.size.settle
        return ConCAConfig.paper(decay=settle, average=settle, **self._schedule(steps), **changes)

    def _dictionary(self, name: str, seed: int) -> Any:
        """A control, or a dictionary that is trained once and then read from the folder."""
        size, device = self.size, torchrun.default_device()
        if name in NAMES:
            return controls(self._training_rows, size.width, seed=seed)[name].to(device)
        folder = self.study.folder / "dictionaries" / f"{name}-{seed}"
        options: dict[str, Any] = {"eval_every": max(1, size.steps // 20), "progress": self.progress}
        if name in self._configs:
            config = replace(self._configs[name], seed=seed)
            return finished(train_conca(self._training_rows, config, to=folder, **options))
        if not (folder / saving.MANIFEST).exists():
            options |= self._schedule(size.steps)
            if name == "p_anneal":
                options |= {"l1_coefficient": 0.1, "l1_warm_up_steps": min(400, size.steps // 10)}
            finished(train_sae(self._training_rows, name, seed=seed, **options)).save(folder)
        return SAEDictionary.from_saved(saving.read(folder, "sae")).to(device)

    def _scores(self, name: str, seed: int) -> pd.DataFrame:
        return self._bench.scores({name: self._dictionary(name, seed)})

    def _history(self, name: str, seed: int) -> pd.DataFrame:
        return self._dictionary(name, seed).history

    def _cell(self, cell: dict[str, Any]) -> pd.DataFrame:
        """Train and score one setting of the ablation."""
        config = self._paper_config(self.size.ablation_steps, **cell)
        try:
            conca = finished(
                train_conca(self._training_rows, config, eval_every=config.steps, progress=False)
            )
        except FloatingPointError:
            return pd.DataFrame({"metric": ["diverged"], "value": [1.0]})
        concepts, rows = self._concepts, self._scored_rows
        if clip := cell.get("clip"):  # The paper's toy setting clamps the rows that it is scored on, too.
            concepts = [
                c._replace(source=_clipped(c.source, clip), target=_clipped(c.target, clip)) for c in concepts
            ]
            rows = _clipped(rows, clip)
        mpcs = [evals.mpc(conca, concepts, exponentiate=each) for each in (True, False)]
        return pd.concat([evals.pair_auc(conca, concepts), *mpcs, evals.reconstruction(conca, rows)])


def _clipped(acts: Any, limit: float) -> Activations:
    return Activations(acts.tensor.clamp(-limit, limit), acts.origin, acts.pool, acts.rows)
