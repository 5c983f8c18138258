"""Every classifier of a sweep, fitted on the training rows and scored on the others."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from tokmix_lens.activations.rows import Activations
from tokmix_lens.core.kernels import product
from tokmix_lens.core.site import Site
from tokmix_lens.core.unembedding import Unembedding, as_head
from tokmix_lens.mixture import baselines
from tokmix_lens.mixture.baselines import (
    DIFFERENCE_IN_MEANS,
    GAUSSIAN_HEAD,
    MAJORITY_CLASS,
    MIXTURE,
    MLP,
    NEAREST_BY_COSINE,
    NON_NEGATIVE_L1,
    RANDOM_TOKENS,
    ROTATED_HEAD,
    SHUFFLED_LABELS,
    TEXT_LENGTH,
    Labelled,
    Linear,
    Scorer,
)
from tokmix_lens.mixture.paper_recipe import solve_paper
from tokmix_lens.mixture.solver import Mixture, solve
from tokmix_lens.stats.splits import PARTS, shuffled_labels

BUDGETED = (MIXTURE, RANDOM_TOKENS, SHUFFLED_LABELS, GAUSSIAN_HEAD, ROTATED_HEAD)
SITELESS = (TEXT_LENGTH, MAJORITY_CLASS)
_RANDOM_TOKEN_SEEDS = (42, 123)
_L1 = 1e-3
Record = dict[str, Any]


@dataclass
class Fitter:
    """One task's rows at every site. Each fit gives a record with its validation scores and its test hits."""

    acts: Mapping[Site, Activations]
    head: Unembedding
    codes: np.ndarray
    parts: np.ndarray
    units: np.ndarray
    lengths: np.ndarray
    epochs: int
    seed: int
    _made: tuple[str, Unembedding] | None = None

    def budgeted(
        self, method: str, solver: str, sites: Sequence[Site], ks: Sequence[int]
    ) -> Iterator[Record]:
        """A mixture of each size at each site."""
        codes = self._shuffled if method == SHUFFLED_LABELS else self.codes
        rows = [self._split(site, codes) for site in sites]
        if method == RANDOM_TOKENS:
            fits = (self._random_tokens(solver, rows, k) for k in ks)
        else:
            fits = ([fit] for fit in self._mixtures(solver, rows, self._head(method), ks))
        for k, draws in zip(ks, fits, strict=True):
            for site, split, mixtures in zip(sites, rows, zip(*draws, strict=True), strict=True):
                scorers = [_linear(mixture, split[0]) for mixture in mixtures]
                yield {"site": site, "k": k, "n_tokens": len(mixtures[0].rows)} | _scored(scorers, split)

    def unbudgeted(self, method: str, sites: Sequence[Any]) -> Iterator[Record]:
        """A baseline or a control that has no K."""
        rows = [self._split(site, self.codes) for site in sites]
        sizes: list[Any] = [None] * len(sites)
        if method == NON_NEGATIVE_L1:
            [mixtures] = self._mixtures("paper", rows, self.head, [len(self.head.atoms)], _L1)
            scorers: list[Scorer] = [_linear(m, split[0]) for m, split in zip(mixtures, rows, strict=True)]
            sizes = [len(mixture.rows) for mixture in mixtures]
        else:
            scorers = [self._plain(method, train, validation) for train, validation, _ in rows]
        for site, size, scorer, split in zip(sites, sizes, scorers, rows, strict=True):
            yield {"site": site, "k": None, "n_tokens": size} | _scored([scorer], split)

    def _plain(self, method: str, train: Labelled, validation: Labelled) -> Scorer:
        if method == DIFFERENCE_IN_MEANS:
            return baselines.difference_in_means(train)
        if method == NEAREST_BY_COSINE:
            return baselines.nearest_by_cosine(train)
        if method == MLP:
            return baselines.mlp(train, self.epochs, self.seed)
        if method == MAJORITY_CLASS:
            return lambda x: train.y.bincount().log().expand(len(x), -1)
        return baselines.dense_probe(train, validation, refit=False)

    def _split(self, site: Site | None, codes: np.ndarray) -> list[Labelled]:
        if site is None:  # With the square, a class can also be the one of middle length.
            length = torch.tensor(self.lengths).log().float()
            x = torch.stack([length, (length - length.mean()).square()], dim=1)
        else:
            x = self.head.view(self.acts[site].tensor.to(self.head.atoms), self.acts[site].origin)
            if (x.amax(dim=0) - x.amin(dim=0)).max() <= 1e-5 * x[0].abs().max():
                raise ValueError(
                    f"At site {site!r} every row is the same. Leave it out of sites=, or use pool='mean'."
                )
        y = torch.tensor(codes, device=x.device)
        return [Labelled(x[self.parts == part], y[self.parts == part]) for part in PARTS]

    def _mixtures(
        self, solver: str, rows: list[list[Labelled]], head: Unembedding, ks: Sequence[int], l1: float = 0.0
    ) -> Iterator[Sequence[Mixture]]:
        """For each k, each site's mixture."""
        trains = [split[0] for split in rows]
        if solver == "paper":
            return solve_paper(
                torch.stack([t.x for t in trains]), trains[0].y, head.atoms, ks, self.epochs, self.seed, l1
            )
        return zip(*(solve(*train, head, ks, None) for train in trains), strict=True)

    def _random_tokens(self, solver: str, rows: list[list[Labelled]], k: int) -> list[Sequence[Mixture]]:
        head = self.head
        if k >= head.shape[0]:
            return list(self._mixtures(solver, rows, head, [k]))
        generators = (torch.Generator().manual_seed(seed) for seed in _RANDOM_TOKEN_SEEDS)
        drawn = (torch.randperm(head.shape[0], generator=generator)[:k] for generator in generators)
        if solver == "paper":
            return [next(self._mixtures(solver, rows, as_head(head.atoms[some]), [k])) for some in drawn]
        heads = [as_head(head.atoms[some]) for some in drawn]
        return [[solve(*split[0], few, [k], None, readable=False)[0] for split in rows] for few in heads]

    @cached_property
    def _shuffled(self) -> np.ndarray:
        """Labels that say nothing, to fit and to choose on. The test rows keep their own."""
        codes, random = self.codes.copy(), np.random.default_rng(self.seed)
        for chosen in (self.parts == part for part in PARTS[:2]):
            codes[chosen] = shuffled_labels(codes[chosen], self.units[chosen], random)
        return codes

    def _head(self, method: str) -> Unembedding:
        atoms, generator = self.head.atoms, torch.Generator().manual_seed(self.seed + 0x5EED)
        if method not in (GAUSSIAN_HEAD, ROTATED_HEAD):
            return self.head
        if self._made is None or self._made[0] != method:
            self._made = None  # One at a time: a head can take gigabytes.
            if method == ROTATED_HEAD:
                turn = torch.linalg.qr(torch.randn(atoms.shape[1], atoms.shape[1], generator=generator)).Q
                made = product(atoms, turn.to(atoms))
            else:
                spread = atoms.norm().item() / atoms.numel() ** 0.5
                made = torch.randn(atoms.shape, generator=generator).mul_(spread).to(atoms)
            self._made = method, replace(self.head, atoms=made)
        return self._made[1]


def _linear(mixture: Mixture, train: Labelled) -> Linear:
    return Linear(mixture.vectors, mixture.bias, train.x.mean(dim=0))


def _scored(scorers: Sequence[Scorer], split: list[Labelled]) -> Record:
    """Averaged over the scorers. `hits` has a digit for each test row: how many of them got it right."""
    _, validation, test = split
    scores = torch.cat([scorer(validation.x) for scorer in scorers])
    truth = validation.y.repeat(len(scorers))
    hits = torch.stack([scorer(test.x).argmax(dim=1) == test.y for scorer in scorers]).sum(dim=0)
    return {
        "validation": (scores.argmax(dim=1) == truth).double().mean().item(),
        "loss": cross_entropy(scores, truth).item(),
        "hits": "".join(map(str, hits.tolist())),
        "draws": len(scorers),
    }
