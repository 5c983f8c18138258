"""How well a logistic probe on a dictionary's codes does on tasks, by the area under the ROC curve."""

import warnings
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Bool, Float
from scipy.stats import rankdata
from torch import Tensor

from tokmix_lens.core.checks import check_count
from tokmix_lens.dictionaries.autoencoder import CodeValues
from tokmix_lens.dictionaries.dictionary import Dictionary
from tokmix_lens.evals.captured_inputs import TaskRows, checked, codes_of
from tokmix_lens.evals.item_scores import by_item, scores, summarised
from tokmix_lens.stats import wide_logistic
from tokmix_lens.stats.correlation import correlations

SHOTS = (4, 8, 16, 32, 128)
_MANY_TASKS = 5
Predictions = Iterable[tuple[str, Float[Tensor, "*draws n_test"]]]
Predict = Callable[[TaskRows, CodeValues, CodeValues], Predictions]
"""From a task and the codes of its training and test rows, each metric's name and test logits."""


def few_shot(
    dictionary: Dictionary,
    tasks: list[TaskRows],
    *,
    shots: Sequence[int] = SHOTS,
    draws: int | None = None,
    seed: int = 0,
    detail: bool = False,
) -> pd.DataFrame:
    """`auc_4_shot` and so on: probes on all codes, from a few rows, with a cross-validated penalty.

    Each of `draws` samples has as many rows of one class as of the other, and is the same for every
    dictionary. By default there are 3 for each task, or 20 if there are fewer than five tasks.
    """
    return _reported(few_shot_parts(dictionary, tasks, shots, draws, seed), detail)


def few_shot_parts(
    dictionary: Dictionary,
    tasks: list[TaskRows],
    shots: Sequence[int] = SHOTS,
    draws: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """What `few_shot` sums up."""
    few = sum(not task.shifted for task in checked(tasks, TaskRows, "capture_tasks")) < _MANY_TASKS
    n_draws = check_count("draws", (20 if few else 3) if draws is None else draws)
    shots = np.atleast_1d(shots).tolist()
    if any(check_count("shots", n) < 4 or n % 2 for n in shots):
        raise ValueError(f"shots must be even numbers of at least 4, but are {shots!r}.")

    def predict(task: TaskRows, train: CodeValues, test: CodeValues) -> Predictions:
        own, other = wide_logistic.kernels(train, test)
        for n in shots:
            chosen = drawn_rows(task.train_labels, n, n_draws, seed)
            if chosen is None:
                warnings.warn(
                    f"Task {task.name!r} has too few rows for {n} shots, and is left out of that figure.",
                    stacklevel=2,
                )
                continue
            kernels = own[chosen[:, :, None], chosen[:, None]]
            probes = wide_logistic.cross_validated(kernels, torch.arange(n) >= n // 2)
            to_test = rearrange(other[:, chosen], "test draw shot -> draw test shot")
            yield f"auc_{n}_shot", probes.logits(to_test)

    return _scored(dictionary, tasks, predict, is_shifted=False)


def drawn_rows(labels: Bool[Tensor, "n_train"], n: int, draws: int, seed: int) -> Tensor | None:
    """`[draws, n]` row numbers, the first half of each from class 0; None if a class has too few."""
    random, classes = np.random.default_rng([seed, n]), [np.flatnonzero(labels.numpy() == c) for c in (0, 1)]
    if min(map(len, classes)) < n // 2:
        return None
    drawn = [[random.choice(rows, n // 2, replace=False) for rows in classes] for _ in range(draws)]
    return rearrange(torch.tensor(np.array(drawn)), "draw label shot -> draw (label shot)")


def shifted(
    dictionary: Dictionary, tasks: list[TaskRows], *, c: float = 1.0, detail: bool = False
) -> pd.DataFrame:
    """`auc_shifted`: a probe on all codes with a fixed penalty, tested on another distribution."""
    return _reported(shifted_parts(dictionary, tasks, c), detail)


def shifted_parts(dictionary: Dictionary, tasks: list[TaskRows], c: float = 1.0) -> pd.DataFrame:
    """What `shifted` sums up."""

    def predict(task: TaskRows, train: CodeValues, test: CodeValues) -> Predictions:
        own, other = wide_logistic.kernels(train, test)
        yield "auc_shifted", wide_logistic.fit(own, task.train_labels, c).logits(other)

    return _scored(dictionary, tasks, predict, is_shifted=True)


def sparse_probing(
    dictionary: Dictionary, tasks: list[TaskRows], *, ks: Sequence[int] = (1, 5), detail: bool = False
) -> pd.DataFrame:
    """`auc_1_code` and `auc_5_code`: probes on only the codes that correlate most with the training labels.

    A probe on all codes does as well on any rotation of the stream. This one needs single codes to mean
    something.
    """
    return _reported(sparse_probing_parts(dictionary, tasks, ks), detail)


def sparse_probing_parts(
    dictionary: Dictionary, tasks: list[TaskRows], ks: Sequence[int] = (1, 5)
) -> pd.DataFrame:
    """What `sparse_probing` sums up."""

    def predict(task: TaskRows, train: CodeValues, test: CodeValues) -> Predictions:
        strength = correlations(task.train_labels.float(), train).abs()
        for k in np.atleast_1d(ks).tolist():
            chosen = strength.topk(min(check_count("ks", k), len(strength))).indices
            spread = train[:, chosen].std(dim=0)
            # In float64, so that test rows with equal codes stay tied.
            own, other = wide_logistic.kernels(
                *((z[:, chosen] / torch.where(spread > 0, spread, 1)).cpu().double() for z in (train, test))
            )
            yield f"auc_{k}_code", wide_logistic.fit(own, task.train_labels, 1.0).logits(other)

    return _scored(dictionary, tasks, predict, is_shifted=False)


def _reported(parts: pd.DataFrame, detail: bool) -> pd.DataFrame:
    return by_item(parts) if detail else summarised(parts)


def _scored(
    dictionary: Dictionary, tasks: list[TaskRows], predict: Predict, is_shifted: bool
) -> pd.DataFrame:
    """A row for each task; or, where tasks are too few for an interval, for each `part` of its test rows."""
    found: dict[str, dict[TaskRows, np.ndarray]] = {}
    names: dict[TaskRows, str] = {}
    for task in checked(tasks, TaskRows, "capture_tasks"):
        if task.shifted == is_shifted:
            names[task] = f"{task.name} {len(names)}" if task.name in names.values() else task.name
            train, test = codes_of(dictionary, task.train), codes_of(dictionary, task.test)
            for metric, logits in predict(task, train, test):
                draws = [auc_by_row(row, task.test_labels.numpy()) for row in np.atleast_2d(logits.numpy())]
                found.setdefault(metric, {})[task] = np.array(draws)
    if not found:
        wanted = "shifted: a (train, test) pair" if is_shifted else "a single table with enough rows"
        raise ValueError(f"None of these tasks is {wanted}. Add one to capture_tasks.")
    tables = [
        scores(metric, [names[task] for task in by_task], [v.mean() for v in by_task.values()]).assign(part=0)
        if len(by_task) >= _MANY_TASKS
        else pd.concat(_within_task(metric, names[task], task, values) for task, values in by_task.items())
        for metric, by_task in found.items()
    ]
    return pd.concat(tables, ignore_index=True).drop(columns="value")


def _within_task(
    metric: str, name: str, task: TaskRows, values: Float[np.ndarray, "draws n_test"]
) -> pd.DataFrame:
    """Parts are clusters of test rows. Several draws each get their own share of those, so that both vary."""
    rows = np.arange(values.shape[1])
    part = rows if task.test_groups is None else pd.factorize(task.test_groups)[0]
    part = part % len(values) if len(values) > 1 else part
    own = values[part % len(values), rows]
    own += values.mean() - own.mean()  # The figure itself is that of every draw on every row.
    table = scores(metric, name, np.bincount(part, own) / len(rows), np.bincount(part) / len(rows))
    return table.assign(part=table.index)


def auc_by_row(logits: Float[np.ndarray, "n"], y: Bool[np.ndarray, "n"]) -> Float[np.ndarray, "n"]:
    """Values whose mean is the AUC, and whose standard error is DeLong's."""
    logits = np.round(logits / (np.abs(logits).max() or 1), 12)  # Equal rows can differ in the last bits.
    below = rankdata(logits)
    below[y] -= rankdata(logits[y])
    below[~y] -= rankdata(logits[~y])
    placed = np.where(y, below / (~y).sum(), 1 - below / y.sum())
    auc = placed[y].mean()
    return auc + (placed - auc) * len(y) / np.where(y, y.sum(), (~y).sum())
