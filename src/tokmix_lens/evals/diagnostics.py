"""The ConCA paper's checks of its assumptions about a model, and its picture of a task's codes."""

import numpy as np
import pandas as pd
import scipy.linalg
import torch
from einops import rearrange
from sklearn.manifold import TSNE

from tokmix_lens.core.checks import check_count
from tokmix_lens.core.table_kinds import of_kind
from tokmix_lens.core.unembedding import Unembedding
from tokmix_lens.dictionaries.dictionary import Dictionary
from tokmix_lens.evals.captured_inputs import ConceptRows, TaskRows, as_seen, checked, codes_of
from tokmix_lens.evals.item_scores import SUMMARY, scores, summarised
from tokmix_lens.stats import wide_logistic
from tokmix_lens.stats.intervals import POSITIVE, ratio_interval

_SUFFICIENCY = ["entropy_bits", "entropy_bits_shuffled", "accuracy", "accuracy_shuffled"]


def diversity(head: Unembedding, *, candidates: int = 16384, draws: int = 3, seed: int = 0) -> pd.DataFrame:
    """Whether some `d_model` tokens' differences from a reference token span the stream (appendix K).

    Args:
        head: The paper's is `unembedding(model, basis="raw")`. For a LayerNorm model, the default basis has
            one dimension fewer.
        candidates: Tokens to draw, among which LU pivoting picks the most independent.
        draws: Draws to average over.
        seed: Fixes them.

    Returns:
        The singular values by `index`, with the `selection` `"pivoted"` and, as the control, `"random"`.
    """
    if not isinstance(head, Unembedding):
        raise TypeError(f"Wanted unembedding(model, basis='raw'), but got a {type(head).__name__}.")
    n_tokens, width = head.shape
    if min(n_tokens, check_count("candidates", candidates)) <= width:
        raise ValueError(
            f"More than {width} candidates are needed, but there are {min(n_tokens, candidates)}. Raise "
            "candidates."
        )
    random, spectra = np.random.default_rng(seed), []
    for _ in range(check_count("draws", draws)):
        atoms = head.atoms[random.permutation(n_tokens)[:candidates]].cpu().double().numpy()
        differences = atoms[1:] - atoms[0]
        pivoted = np.argsort(scipy.linalg.lu(differences, p_indices=True)[0])[:width]
        spectra.append([scipy.linalg.svdvals(rows) for rows in (differences[pivoted], differences[:width])])
    by_selection = rearrange(np.array(spectra), "draw selection index -> selection index draw")
    rows = [
        (selection, index, *ratio_interval(values, np.ones(draws), POSITIVE))
        for selection, spectrum in zip(("pivoted", "random"), by_selection, strict=True)
        for index, values in enumerate(spectrum)
    ]
    return of_kind("diversity", pd.DataFrame(rows, columns=["selection", "index", *SUMMARY]))


def sufficiency(
    concepts: list[ConceptRows], *, c: float = 1.0, splits: int = 3, seed: int = 0, detail: bool = False
) -> pd.DataFrame:
    """How sure a probe is of each concept on 30% of its pairs, after training on the rest (appendix L).

    `entropy_bits` is near 0 where rows settle the concept. But a probe can be sure and wrong, so there is
    also its `accuracy`, and both again for a control in which half of the pairs have their labels swapped.
    """
    tables = []
    for i, concept in enumerate(checked(concepts, ConceptRows, "capture_pairs")):
        n, random = len(concept.source), np.random.default_rng([seed, i])
        x, found = torch.cat([as_seen(concept.source), as_seen(concept.target)]), []
        for pairs in concept.splits(0.7, check_count("splits", splits), random):
            train, test = (np.append(part, part + n) for part in pairs)
            own, other = wide_logistic.kernels(x[train], x[test])
            swapped = np.tile([np.zeros(n, bool), random.permutation(n) < n // 2], 2)
            y = torch.from_numpy((np.arange(2 * n) >= n) ^ swapped)
            logits = wide_logistic.fit(own, y[:, train], c).logits(other)
            bits = torch.distributions.Bernoulli(logits=logits).entropy().mean(dim=1) / np.log(2)
            found.append(torch.cat([bits, ((logits > 0) == y[:, test]).double().mean(dim=1)]))
        if found:
            tables.append(scores(_SUFFICIENCY, concept.name, torch.stack(found).mean(dim=0)))
    if not tables:
        raise ValueError("No concept has pairs that can be held out. Add pairs of other words.")
    return of_kind("sufficiency", summarised(pd.concat(tables), detail))


def tsne(dictionary: Dictionary, task: TaskRows, *, seed: int = 0) -> pd.DataFrame:
    """A task's test rows laid out by t-SNE on their codes: `x`, `y` and `label`."""
    if not isinstance(task, TaskRows):
        raise TypeError(
            f"Wanted one of the tasks that capture_tasks returns, but got a {type(task).__name__}."
        )
    z = codes_of(dictionary, task.test)
    kernel = wide_logistic.kernels(z, z[:1])[0]
    distances = (kernel.diagonal()[:, None] + kernel.diagonal() - 2 * kernel).clamp(min=0).sqrt().numpy()
    perplexity = min(30, (len(z) - 1) / 3)
    layout = TSNE(perplexity=perplexity, metric="precomputed", init="random", random_state=seed)
    x, y = layout.fit_transform(distances).T
    return of_kind("tsne", pd.DataFrame({"x": x, "y": y, "label": task.test_labels.numpy()}))
