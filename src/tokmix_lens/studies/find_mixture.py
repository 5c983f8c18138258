"""From labelled texts to a probe, with the site chosen and the result tested."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import sem
from sklearn.base import clone

from tokmix_lens.activations.outsized import fit_to_learn_from
from tokmix_lens.activations.rows import Activations
from tokmix_lens.capturing.capture import capture, parse_sites, reading_of_options
from tokmix_lens.capturing.packing import ids_as_read
from tokmix_lens.core.checks import check_choice
from tokmix_lens.core.progress import progress_bar
from tokmix_lens.core.site import Site, depth
from tokmix_lens.core.unembedding import Unembedding
from tokmix_lens.data.labels import number_labels
from tokmix_lens.hooks.hook import Hook
from tokmix_lens.mixture import baselines
from tokmix_lens.mixture.baselines import Labelled, dense_probe, difference_in_means
from tokmix_lens.mixture.probe import TokenMixtureProbe
from tokmix_lens.models.attach import host_of
from tokmix_lens.models.hook_registry import attached_hooks_aside
from tokmix_lens.models.lm_head import unembedding
from tokmix_lens.models.tokenising import Texts, checked_items, decoded
from tokmix_lens.stats.accuracy import accuracies
from tokmix_lens.stats.splits import PARTS, partition


@attached_hooks_aside()
def find_mixture(
    model: Any,
    texts: Texts,
    labels: Any,
    k: int = 10,
    *,
    groups: Any = None,
    sites: Iterable[Site] | None = None,
    pool: str = "last",
    hooks: Sequence[Hook] = (),
    basis: str = "folded",
    solver: str = "forward",
    readable: bool = True,
    ridge: float | str = "auto",
    epochs: int = 3,
    seed: int = 0,
    progress: bool = True,
    **options: Any,
) -> TokenMixtureProbe:
    """Capture every block once, choose the site on validation rows, and report on test rows.

    The rows are split 60:20:20. The probe that is returned is fitted on the training and validation rows and
    has never seen the test rows. Beside the usual attributes it has:

    - `beats_chance_`: whether the interval of its balanced accuracy is above chance. If not, the tokens may
      be noise, and a warning, the probe's `repr` and its view say so.
    - `report_`: test `accuracy` and `balanced` accuracy with 95% intervals, beside a dense probe, difference
      in means and the majority class, all at the chosen site.
    - `sites_`: each site's validation accuracy and log loss, the loss's standard error, and the
      tokens' readability. The loss leaves out outsized rows.
    - `split_`: each row's part, and `n_joined_`: how many texts or groups were joined to another for their
      text.

    Args:
        model: A model from any host.
        texts: As in `capture`.
        labels: A label of any type for each text.
        k: The most tokens to use.
        groups: A value for each text; equal ones stay on one side of the split. Texts that are equal,
            or nearly so, always do.
        sites: The sites to choose among; by default every block. Of those within a standard error of the
            lowest validation loss, the most readable wins. The last block and `"final"` win only if there is
            no other.
        pool: `"last"` or `"mean"`.
        hooks: Hooks that act while the texts are read. Attached ones don't.
        basis: As in `unembedding`.
        solver: As in `TokenMixtureProbe`.
        readable: As in `TokenMixtureProbe`.
        ridge: As in `TokenMixtureProbe`.
        epochs: As in `TokenMixtureProbe`.
        seed: Fixes the split.
        progress: Show progress bars.
        **options: Passed to `capture`, such as `chat=True`.
    """
    check_choice("pool", pool, ("last", "mean"))
    if "site" in options:
        raise TypeError(f"find_mixture chooses among sites. For one, pass sites=[{options['site']!r}].")
    host = host_of(model)
    items = checked_items(host, texts)
    classes, codes = number_labels(labels, len(items))
    ids = ids_as_read(host, items, reading_of_options(host, options | {"pool": pool}))
    parts, units, n_joined = partition(decoded(host, items), classes, codes, groups, seed, ids)
    train, validation, test = (parts == part for part in PARTS)
    head = unembedding(model, basis=basis)
    probe = TokenMixtureProbe(
        head, k, solver=solver, readable=readable, ridge=ridge, epochs=epochs, seed=seed
    )
    probe.check_parameters()

    tried = list(dict.fromkeys(parse_sites(host, range(host.n_layers) if sites is None else sites).values()))
    captured = capture(model, items, tried, pool=pool, hooks=hooks, progress=progress, **options)
    scores = []
    for site in progress_bar(tried, "fit", progress):
        fitted = clone(probe).fit(captured[site][train], codes[train])
        chances = fitted.predict_proba(captured[site][validation])
        accuracy = np.mean(chances.argmax(axis=1) == codes[validation])
        losses = -np.log(chances[np.arange(len(chances)), codes[validation]].clip(min=1e-15))
        rows = head.view(captured[site][validation].tensor, captured[site].origin)
        losses = losses[fit_to_learn_from(rows, torch.tensor(codes[validation])).numpy()]
        scores.append((site, accuracy, losses.mean(), sem(losses), fitted.readability_ or 0.0))
    table = pd.DataFrame(scores, columns=["site", "accuracy", "log_loss", "standard_error", "readability"])
    acts = captured[tried[_best_site(table, host.n_layers)]]

    probe.fit(acts[~test], classes[codes[~test]])
    probe.sites_ = table
    probe.split_ = pd.Series(parts, name="split")
    probe.report_ = _report(probe, head, acts, codes, parts, units)
    probe.beats_chance_, probe.n_joined_ = bool(probe.report_["beats_chance"][0]), n_joined
    probe.remember_clusters(acts, units)
    if not probe.beats_chance_:
        warnings.warn(probe.chance_notice(), stacklevel=3)
    return probe


def _best_site(table: pd.DataFrame, n_layers: int) -> int:
    """The row of the most readable site that ties with the best, or else of the one nearest the middle."""
    depths = table["site"].map(depth)
    early = depths < n_layers - 1  # A push after the last block goes straight to the logits.
    eligible = table[early] if early.any() else table
    best = eligible.loc[eligible["log_loss"].idxmin()]
    tied = eligible[eligible["log_loss"] <= best["log_loss"] + best["standard_error"]]
    ranked = tied.sort_values("log_loss").index
    return min(ranked, key=lambda row: (-tied["readability"][row], abs(depths[row] - n_layers // 2)))


def _report(
    probe: TokenMixtureProbe,
    head: Unembedding,
    acts: Activations,
    codes: np.ndarray,
    parts: np.ndarray,
    units: np.ndarray,
) -> pd.DataFrame:
    x, y = head.view(acts.tensor, acts.origin), torch.tensor(codes)
    held = parts == "test"
    train, validation, test = (Labelled(x[parts == part], y[parts == part]) for part in PARTS)
    predictions = {
        baselines.SOLVERS[probe.solver]: probe.predict_proba(acts[held]).argmax(axis=1),
        baselines.DENSE_PROBE: dense_probe(train, validation).predict(test.x),
        baselines.DIFFERENCE_IN_MEANS: difference_in_means(Labelled(x[~held], y[~held])).predict(test.x),
        baselines.MAJORITY_CLASS: np.bincount(codes[~held]).argmax(),
    }
    return pd.DataFrame(
        {"method": method, "site": acts.site} | accuracies(predicted == codes[held], codes[held], units[held])
        for method, predicted in predictions.items()
    )
