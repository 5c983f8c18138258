"""From labelled texts to a probe, with the site chosen and the result tested."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import sem
from sklearn.base import clone
from tqdm.auto import tqdm

from tokmix_lens.activations.rows import Activations
from tokmix_lens.core.checks import check_choice
from tokmix_lens.core.site import Site
from tokmix_lens.core.statistics import share_interval
from tokmix_lens.core.unembedding import Unembedding
from tokmix_lens.data.labels import number_labels
from tokmix_lens.data.splits import PARTS, split_rows, units_of
from tokmix_lens.hooks.attach import host_of
from tokmix_lens.hooks.capture import capture, parse_sites
from tokmix_lens.hooks.head import unembedding
from tokmix_lens.hooks.prompts import Texts, as_list
from tokmix_lens.hooks.slots import attached_hooks_aside
from tokmix_lens.mixture.baselines import Labelled, dense_probe, difference_in_means
from tokmix_lens.mixture.probe import TokenMixtureProbe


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

    - `report_`: test accuracy with a 95% interval, beside a dense probe, difference in means and the
      majority class, all at the chosen site.
    - `sites_`: each site's validation accuracy and log loss, the loss's standard error, and the
      tokens' readability.
    - `split_`: each row's part.

    Args:
        model: A model from any host.
        texts: As in `capture`.
        labels: A label of any type for each text.
        k: The most tokens to use.
        groups: A value for each text; equal ones stay on one side of the split. Repeated texts always do.
        sites: The sites to choose among, by lowest validation loss. By default every block is scored and,
            of those within a standard error of the best, the most readable wins, but never the last.
        pool: `"last"` or `"mean"`.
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
    items = as_list(texts)
    if isinstance(texts, Iterator):  # Anything else goes to capture as it came, to be checked for padding.
        texts = items
    classes, codes = number_labels(labels, len(items))
    parts = split_rows(items, classes, codes, groups, seed)
    train, validation, test = (parts == part for part in PARTS)
    head = unembedding(model, basis=basis)
    probe = TokenMixtureProbe(
        head, k, solver=solver, readable=readable, ridge=ridge, epochs=epochs, seed=seed
    )
    probe.check_parameters()

    tried = list(dict.fromkeys(parse_sites(host, range(host.n_layers) if sites is None else sites).values()))
    captured = capture(model, texts, tried, pool=pool, progress=progress, **options)
    scores = []
    for site in tqdm(tried, desc="fit", unit="site", delay=1, leave=False, disable=not progress):
        fitted = clone(probe).fit(captured[site][train], codes[train])
        chances = fitted.predict_proba(captured[site][validation])
        accuracy = np.mean(chances.argmax(axis=1) == codes[validation])
        losses = -np.log(chances[np.arange(len(chances)), codes[validation]].clip(min=1e-15))
        scores.append((site, accuracy, losses.mean(), sem(losses), fitted.readability_ or 0.0))
    table = pd.DataFrame(scores, columns=["site", "accuracy", "log_loss", "standard_error", "readability"])
    acts = captured[tried[_best_block(table) if sites is None else table["log_loss"].idxmin()]]

    probe.fit(acts[~test], classes[codes[~test]])
    probe.sites_ = table
    probe.split_ = pd.Series(parts, name="split")
    probe.report_ = _report(probe, head, acts, codes, parts, units_of(items, groups))
    return probe


def _best_block(table: pd.DataFrame) -> int:
    """Of the blocks that tie with the best, the most readable, or else the one nearest the middle."""
    eligible = table[: max(1, len(table) - 1)]  # A push after the last block goes straight to the logits.
    best = eligible.loc[eligible["log_loss"].idxmin()]
    tied = eligible[eligible["log_loss"] <= best["log_loss"] + best["standard_error"]]
    ranked = tied.sort_values("log_loss").index
    return min(ranked, key=lambda block: (-tied["readability"][block], abs(block - len(table) // 2)))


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
        "token mixture": probe.predict_proba(acts[held]).argmax(axis=1),
        "dense probe": dense_probe(train, validation).predict(test.x),
        "difference in means": difference_in_means(Labelled(x[~held], y[~held])).predict(test.x),
        "majority class": np.bincount(codes[~held]).argmax(),
    }
    rows = [
        (method, acts.site, *share_interval(predicted == codes[held], units[held]), len(test.y))
        for method, predicted in predictions.items()
    ]
    return pd.DataFrame(rows, columns=["method", "site", "accuracy", "low", "high", "n_test"])
