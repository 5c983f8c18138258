"""Dictionaries head to head, on shared activations and beside their controls."""

import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from tokmix_lens import evals
from tokmix_lens.conca.controls import NAMES, controls
from tokmix_lens.core.checks import listing
from tokmix_lens.core.site import Site
from tokmix_lens.data.pairs import read_pairs
from tokmix_lens.evals.sharing import shared_reading
from tokmix_lens.hooks.attach import host_of
from tokmix_lens.hooks.capture import capture
from tokmix_lens.hooks.prompts import Texts
from tokmix_lens.hooks.slots import attached_hooks_aside
from tokmix_lens.hooks.windows import open_corpus
from tokmix_lens.steering.dictionary import Dictionary
from tokmix_lens.studies.verdicts import judged

EVALUATIONS = ("mpc", "rank_fraction", "reconstruction", "fidelity", "few_shot", "shifted", "sparse_probing")


@attached_hooks_aside()
def compare(
    dictionaries: Mapping[str, Dictionary],
    model: Any,
    texts: Texts,
    *,
    pairs: Any = None,
    tasks: Any = None,
    only: list[str] | None = None,
    max_tokens: int | None = 10_000,
    bos: bool | None = None,
    max_length: int | None = None,
    text: str | None = None,
    encoding: str = "utf-8-sig",
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """Run every evaluation on dictionaries of one site, and on controls that have learnt nothing.

    Args:
        dictionaries: By name.
        model: A model from any host.
        texts: A corpus as in `capture`, which no dictionary was trained on. It serves reconstruction and
            fidelity, and gives the controls their mean and covariance.
        pairs: As in `read_pairs`; by default our own.
        tasks: As in `evals.capture_tasks`; by default the shipped sentiment sentences.
        only: Some of `"mpc"`, `"rank_fraction"`, `"reconstruction"`, `"fidelity"`, `"few_shot"`, `"shifted"`
            and `"sparse_probing"`.
        max_tokens: Read this many tokens of `texts`, or with None all.
        bos: By default the dictionaries'. It must be given if they differ.
        max_length: By default the dictionaries' shortest.
        text: As in `capture`.
        encoding: Of the corpus and of the pairs.
        seed: Fixes the splits, the draws and the controls.
        progress: Show bars when the job takes more than a second.

    Returns:
        A row for each `dictionary` and `metric`: its `value`, a 95% interval from `low` to `high` over `n`
        concepts, texts or tasks, and its `unit`; then the `control` that is hardest to beat, the `margin`
        over it with its own interval, and the `verdict` in words.
    """
    if not isinstance(dictionaries, Mapping):
        raise TypeError(
            f"Wanted dictionaries by name, such as {{'conca': conca}}, but got a "
            f"{type(dictionaries).__name__}."
        )
    if taken := [name for name in dictionaries if str(name).split(" ")[0] in NAMES]:
        raise ValueError(
            f"The names {listing(taken)} are those of controls, which compare adds itself. Rename them."
        )
    host = host_of(model)
    reading = shared_reading(host, dictionaries, bos, max_length)
    corpus = open_corpus(host, texts, text, encoding, isinstance(texts, str))
    bench = Bench(
        model, *reading, corpus, read_pairs(pairs, encoding=encoding), tasks, only, max_tokens, seed, progress
    )
    added, rivals = bench.controls_for({name: d.n_codes for name, d in dictionaries.items()})
    return judged(bench.scores({**dictionaries, **added}), rivals)


class Bench:
    """The activations that every dictionary is judged on. `compare` explains the arguments."""

    def __init__(
        self,
        model: Any,
        site: Site,
        bos: bool,
        max_length: int | None,
        corpus: Any,
        pairs: pd.DataFrame,
        tasks: Any,
        only: Any,
        max_tokens: int | None,
        seed: int,
        progress: bool,
        **task_sizes: Any,
    ) -> None:
        self.model, self.seed, self.progress = model, seed, progress
        self.only = set(EVALUATIONS if only is None else [only] if isinstance(only, str) else only)
        if not self.only or self.only - set(EVALUATIONS):
            raise ValueError(f"only must be some of {listing(EVALUATIONS)}, but is {only!r}.")
        host = host_of(model)
        reading: dict[str, Any] = {"site": site, "bos": bos, "max_length": max_length, "progress": progress}
        self.tasks, self.concepts = [], []
        if self.only & {"few_shot", "shifted", "sparse_probing"}:
            self.tasks = evals.capture_tasks(model, tasks, seed=seed, **task_sizes, **reading)
        if only is None:  # Each kind of task is scored if there is one.
            kinds = {task.shifted for task in self.tasks}
            self.only -= {name for name in EVALUATIONS[4:] if (name == "shifted") not in kinds}
        if self.only & {"mpc", "rank_fraction"}:
            self.concepts = evals.capture_pairs(model, pairs, **reading)
        # The corpus may be a stream that can be read only once, so its first texts are kept.
        first, second = itertools.tee(corpus)
        self.rows = capture(model, first, pool="tokens", pack="split", max_tokens=max_tokens, **reading)
        self.texts = list(itertools.islice(second, self.rows.origin.data["n_texts"]))
        self._reading = {"bos": bos, "max_length": max_length, "max_tokens": max_tokens, "progress": progress}
        if len(self.rows) < 2 * host.d_model:
            warnings.warn(
                f"{len(self.rows)} tokens are too few for a covariance of width {host.d_model}, so the "
                "controls are weaker than they should be. Give more texts, or raise max_tokens.",
                stacklevel=3,
            )

    def controls_for(self, widths: Mapping[str, int]) -> tuple[dict[str, Dictionary], dict[str, list[str]]]:
        """The controls, and for each dictionary the names of those at its own width."""
        added: dict[str, Dictionary] = {}
        by_width = {}
        for width in sorted(set(widths.values())):
            made = controls(self.rows, width, seed=self.seed)
            several = len(set(widths.values())) > 1
            by_width[width] = [
                name + f" {width}" * (several and name.startswith("untrained")) for name in made
            ]
            added |= {
                name: d.to(host_of(self.model).device)
                for name, d in zip(by_width[width], made.values(), strict=True)
            }
        return added, {name: by_width[width] for name, width in widths.items()}

    def scores(self, dictionaries: Mapping[str, Dictionary]) -> pd.DataFrame:
        """A row for each dictionary, metric and item."""
        jobs: list[tuple[str, Any, dict[str, Any]]] = [
            ("mpc", self.concepts, {"seed": self.seed}),
            ("mpc", self.concepts, {"seed": self.seed, "exponentiate": False}),
            ("rank_fraction", self.concepts, {}),
            ("reconstruction", self.rows, {}),
            ("few_shot", self.tasks, {"seed": self.seed}),
            ("shifted", self.tasks, {}),
            ("sparse_probing", self.tasks, {}),
        ]
        named = tqdm(dictionaries.items(), desc="compare", delay=1, leave=False, disable=not self.progress)
        tables = [
            getattr(evals, job)(dictionary, given, detail=True, **options).assign(dictionary=name)
            for name, dictionary in named
            for job, given, options in jobs
            if job in self.only
        ]
        if "fidelity" in self.only:
            tables.append(evals.fidelity(dictionaries, self.model, self.texts, detail=True, **self._reading))  # type: ignore[arg-type]
        table = pd.concat(tables)[["dictionary", "metric", "item", "total", "weight"]].astype({"item": str})
        return pd.concat([table[table["dictionary"] == name] for name in dictionaries], ignore_index=True)
