"""How near a direction is to a dictionary's features, and how near chance would be."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from sklearn.base import clone
from torch import Tensor
from torch.nn.functional import normalize
from tqdm.auto import tqdm

from tokmix_lens.core.checks import check_count
from tokmix_lens.core.kernels import product
from tokmix_lens.core.site import parse_site
from tokmix_lens.core.statistics import p_value
from tokmix_lens.data.labels import as_column, number_labels
from tokmix_lens.data.splits import shuffled_labels
from tokmix_lens.mixture.probe import TokenMixtureProbe
from tokmix_lens.steering.dictionary import Dictionary
from tokmix_lens.steering.direction import Direction

_TOP = 10


@torch.no_grad()
def nearest_features(direction: Direction, dictionary: Dictionary, n: int = 10) -> pd.DataFrame:
    """The `n` codes whose decoder vectors have the largest `cosine` with a direction."""
    space = _Space(direction, dictionary)
    best = space.cosines(direction.vector[None])[0].topk(min(check_count("n", n), dictionary.n_codes))
    return pd.DataFrame({"code": best.indices.cpu().numpy(), "cosine": best.values.cpu().numpy()})


@torch.no_grad()
def feature_alignment(
    source: Direction | TokenMixtureProbe,
    dictionary: Dictionary,
    acts: Any = None,
    labels: Any = None,
    *,
    groups: Any = None,
    null: Sequence[Direction] | None = None,
    draws: int = 1000,
    shuffles: int = 99,
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """The largest and the top-10 mean cosine with a dictionary's decoder vectors, against what chance gives.

    The paper's null is isotropic directions, which anything made from activations may beat. Given a probe
    with the rows and labels that it was fitted on, it is also refitted on shuffled labels.

    Args:
        source: A direction, or a probe for each of its classes' directions.
        dictionary: Any dictionary of the same site.
        acts: With a probe, its activations.
        labels: With a probe, its labels.
        groups: If each group has one label, it still has after shuffling.
        null: Directions of your own to serve as a further null, such as your method's on shuffled labels.
        draws: Isotropic directions.
        shuffles: Refits.
        seed: Fixes both.
        progress: Show a bar.

    Returns:
        For each `direction`, `metric` and `null`: the `value`, the `nearest` code, the `null_mean`, `z`, and
        `p` from so many `draws`, which is never below 1 / (draws + 1).
    """
    is_probe = isinstance(source, TokenMixtureProbe)
    if is_probe != (acts is not None) or is_probe != (labels is not None):
        raise ValueError(
            "A probe needs the acts and labels that it was fitted on, for the shuffled-label null. A "
            "direction takes neither: give it null=, or pass its probe."
        )
    named = _directions(source, dictionary) if isinstance(source, TokenMixtureProbe) else [source]
    space, generator = _Space(named[0], dictionary), torch.Generator().manual_seed(seed + 0x5EED)
    isotropic = space.best(torch.randn(_enough("draws", draws), dictionary.d_model, generator=generator))
    nulls = {"isotropic": [isotropic] * len(named)}
    if isinstance(source, TokenMixtureProbe):
        space.dictionary.read(acts[:1])
        classes, codes = number_labels(labels, len(acts))
        if classes.tolist() != source.classes_.tolist():
            raise ValueError(
                f"These labels are {classes.tolist()}, and the probe's {source.classes_.tolist()}. Pass its "
                "own."
            )
        if len(split := getattr(source, "split_", ())) == len(acts):  # find_mixture left the test rows out.
            used = np.asarray(split) != "test"
        else:
            used = np.ones(len(acts), bool)
        units = (
            np.arange(len(acts)) if groups is None else as_column(groups, len(acts), "groups").factorize()[0]
        )
        random, rows, refits = np.random.default_rng(seed), acts[used], []
        for _ in tqdm(
            range(_enough("shuffles", shuffles)), desc="shuffles", delay=1, leave=False, disable=not progress
        ):
            refit = clone(source).fit(rows, shuffled_labels(codes[used], units[used], random))
            refits.append(torch.stack([direction.vector for direction in _directions(refit, dictionary)]))
        nulls["shuffled labels"] = [space.best(vectors) for vectors in torch.stack(refits, dim=1)]
    if null is not None:
        _enough("The number of directions in null", len(null))
        for other in null:
            named[0].check_alike(other, "Make the null at the same site.")
        nulls["yours"] = [space.best(torch.stack([other.vector for other in null]))] * len(named)

    records = []
    for i, direction in enumerate(named):
        values, nearest = (
            space.best(direction.vector[None])[0],
            int(space.cosines(direction.vector[None]).argmax()),
        )
        for name, drawn in nulls.items():
            for metric, value, sample in zip(
                ("max cosine", "top-10 cosine"), values, drawn[i].T, strict=True
            ):
                z = (value - sample.mean()) / sample.std(ddof=1)
                records.append(
                    (
                        direction.name,
                        metric,
                        value,
                        nearest,
                        name,
                        sample.mean(),
                        z,
                        p_value(value, sample),
                        len(sample),
                    )
                )
    return pd.DataFrame(
        records, columns=["direction", "metric", "value", "nearest", "null", "null_mean", "z", "p", "draws"]
    )


class _Space:
    """A dictionary's unit decoder vectors, in a direction's coordinates and as the model sees them."""

    def __init__(self, direction: Direction, dictionary: Dictionary) -> None:
        if not isinstance(direction, Direction) or not isinstance(dictionary, Dictionary):
            raise TypeError(
                f"Wanted a Direction and a Dictionary, but got a {type(direction).__name__} and a "
                f"{type(dictionary).__name__}. For an SAE, use from_sae_lens."
            )
        if direction.site is None and dictionary.site is not None:
            direction = direction.at(dictionary.site)
        self.dictionary, self._origin = dictionary, direction.origin or dictionary.origin
        remedy, vectors = "Use a direction and a dictionary of one site.", dictionary.decoder.float()
        site = dictionary.site if dictionary.site is not None else direction.site
        if direction.origin is not None:
            dictionary.check_origin(direction.origin)
            site = site if site is None else parse_site(site, direction.origin.n_layers)
        if direction.origin and dictionary.origin:
            direction.origin.check_place(dictionary.origin, "This direction", remedy)
            if conversion := direction.origin.conversion_from(dictionary.origin):
                vectors = vectors * conversion[0].to(vectors)
        if (site, dictionary.d_model) != (direction.site, len(direction.vector)):
            raise ValueError(f"{direction} and {dictionary} differ in site or width. {remedy}")
        self._units = self._seen(vectors)

    def _seen(self, vectors: Float[Tensor, "n d_model"]) -> Float[Tensor, "n d_model"]:
        return normalize(self._origin.as_seen(vectors) if self._origin else vectors, dim=1)

    def cosines(self, vectors: Float[Tensor, "n d_model"]) -> Float[Tensor, "n n_codes"]:
        return product(self._seen(vectors.to(self._units)), self._units.T)

    def best(self, vectors: Float[Tensor, "n d_model"]) -> Float[np.ndarray, "n 2"]:
        """Each vector's largest cosine, and the mean of its ten largest."""
        top = torch.cat(
            [self.cosines(part).topk(min(_TOP, len(self._units))).values for part in vectors.split(128)]
        )
        return torch.stack([top[:, 0], top.mean(dim=1)], dim=1).double().cpu().numpy()


def _directions(probe: TokenMixtureProbe, dictionary: Any) -> list[Direction]:
    site = getattr(dictionary, "site", None) if probe.origin_ is None else None
    return [probe.direction(label, site=site) for label in probe.classes_.tolist()]


def _enough(name: str, count: int) -> int:
    if check_count(name, count) < 5:
        raise ValueError(f"{name} must be at least 5 to give a z-score, but is {count}.")
    return count
