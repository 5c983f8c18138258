"""How near a direction is to a dictionary's features, and how near chance would be."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from tokmix_lens.core.progress import progress_bar
from tokmix_lens.core.table_kinds import of_kind
from tokmix_lens.data.labels import number_labels
from tokmix_lens.dictionaries.dictionary import Dictionary
from tokmix_lens.evals.nearest_features import Space
from tokmix_lens.mixture.baselines import SHUFFLED_LABELS
from tokmix_lens.mixture.probe import TokenMixtureProbe
from tokmix_lens.models.tokenising import Texts
from tokmix_lens.stats.intervals import p_value
from tokmix_lens.stats.splits import shuffled_labels
from tokmix_lens.steering.direction import Direction
from tokmix_lens.studies.stability import refitted
from tokmix_lens.studies.study_inputs import check_draws, row_clusters

_METRICS = ("max cosine", "top-10 cosine")


@torch.no_grad()
def feature_alignment(
    source: Direction | TokenMixtureProbe,
    dictionary: Dictionary,
    acts: Any = None,
    labels: Any = None,
    *,
    groups: Any = None,
    texts: Texts = None,
    null: Sequence[Direction] | None = None,
    draws: int = 1000,
    shuffles: int = 99,
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """The largest and the top-10 mean cosine with a dictionary's `vectors`, against what chance gives.

    The paper's null is isotropic directions, which anything made from activations may beat. Given a probe
    with the rows and labels that it was fitted on, it is also refitted on shuffled labels.

    Args:
        source: A direction, or a probe for each of its classes' directions.
        dictionary: Any dictionary of the same site.
        acts: With a probe, its activations.
        labels: With a probe, its labels.
        groups: If each group has one label, it still has after shuffling.
        texts: As in `knock_out`.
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
    space, generator = Space(named[0], dictionary), torch.Generator().manual_seed(seed + 0x5EED)
    isotropic = space.best(torch.randn(check_draws("draws", draws), dictionary.d_model, generator=generator))
    nulls = {"isotropic": [isotropic] * len(named)}
    if isinstance(source, TokenMixtureProbe):
        space.dictionary.read(acts[:1])
        classes, class_ids = number_labels(labels, len(acts))
        if classes.tolist() != source.classes_.tolist():
            raise ValueError(
                f"These labels are {classes.tolist()}, and the probe's {source.classes_.tolist()}. Pass its "
                "own."
            )
        if (used := source.was_fitted_on(acts)).sum() < 0.9 * source.n_rows_:
            raise ValueError(
                f"The probe was fitted on {source.n_rows_} rows, and acts holds {used.sum()} of them. Pass "
                "them all."
            )
        clusters = row_clusters(source, acts, groups, texts, class_ids)
        random, rows, refits = np.random.default_rng(seed), acts[used], []
        for _ in progress_bar(range(check_draws("shuffles", shuffles)), "shuffles", progress):
            refit = refitted(source, rows, shuffled_labels(class_ids[used], clusters[used], random), random)
            refits.append(torch.stack([direction.vector for direction in _directions(refit, dictionary)]))
        nulls[SHUFFLED_LABELS] = [space.best(vectors) for vectors in torch.stack(refits, dim=1)]
    if null is not None:
        check_draws("The number of directions in null", len(null))
        for other in null:
            named[0].check_alike(other, "Make the null at the same site.")
        nulls["yours"] = [space.best(torch.stack([other.vector for other in null]))] * len(named)

    records = []
    for i, direction in enumerate(named):
        values = space.best(direction.vector[None])[0]
        nearest = int(space.cosines(direction.vector[None]).argmax())
        for name, drawn in nulls.items():
            for metric, value, sample in zip(_METRICS, values, drawn[i].T, strict=True):
                z = (value - sample.mean()) / sample.std(ddof=1)
                records.append(
                    {"direction": direction.name, "metric": metric, "value": value, "nearest": nearest}
                    | {"null": name, "null_mean": sample.mean(), "z": z}
                    | {"p": p_value(value, sample), "draws": len(sample)}
                )
    return of_kind("alignment", pd.DataFrame(records))


def _directions(probe: TokenMixtureProbe, dictionary: Dictionary) -> list[Direction]:
    site = dictionary.site if probe.origin_ is None else None
    return [probe.direction(label, site=site) for label in probe.classes_.tolist()]
