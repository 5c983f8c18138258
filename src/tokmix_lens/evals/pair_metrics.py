"""How well single codes track concepts that word pairs define."""

from collections import Counter

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float, Int
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from tokmix_lens.activations.rows import StreamRows
from tokmix_lens.core.checks import check_count
from tokmix_lens.core.kernels import sorted_rows
from tokmix_lens.dictionaries.autoencoder import CodeValues
from tokmix_lens.dictionaries.dictionary import Dictionary
from tokmix_lens.evals.captured_inputs import ConceptRows, as_seen, checked, codes_of
from tokmix_lens.evals.item_scores import scores, summarised
from tokmix_lens.stats import wide_logistic
from tokmix_lens.stats.correlation import correlations
from tokmix_lens.stats.same_text import numbered

_THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5)


def pair_auc(
    dictionary: Dictionary,
    concepts: list[ConceptRows],
    *,
    splits: int = 5,
    seed: int = 0,
    detail: bool = False,
) -> pd.DataFrame:
    """How well one code tells each concept's target words from its source words, on pairs that are held out.

    The code and its sign are those with the best area under the ROC curve on half of the pairs. They are
    scored on the rest, which share no word with that half. Only the order of a code's values counts, so its
    scale does not. On shuffled words it is 0.5, however many codes there are.

    Args:
        dictionary: The dictionary to score.
        concepts: From `capture_pairs`.
        splits: Random halvings to average over.
        seed: Fixes them.
        detail: A row for each concept, with the `code` and `sign` that most halvings chose.
    """
    check_count("splits", splits)
    found = []
    for i, concept in enumerate(checked(concepts, ConceptRows, "capture_pairs")):
        source, target = codes_of(dictionary, concept.source), codes_of(dictionary, concept.target)
        choices, aucs = [], []
        for train, test in concept.splits(0.5, splits, np.random.default_rng([seed, i])):
            code, sign = _best_code(source[train], target[train])
            choices.append((code, sign))
            aucs.append(_aucs(*(sign * z[test, code, None] for z in (source, target))).item())
        if aucs:
            found.append((concept.name, np.mean(aucs), *Counter(choices).most_common(1)[0][0]))
    if not found:
        raise ValueError("No concept has pairs that can be held out. Add pairs of other words.")
    names, values, codes, signs = map(list, zip(*found, strict=True))
    return summarised(scores("pair_auc", names, values).assign(code=codes, sign=signs), detail)


def _best_code(source: CodeValues, target: CodeValues) -> tuple[int, int]:
    """The code and sign with the highest AUC. On few pairs many tie, and the most correlated wins."""
    lead = _aucs(source, target) - 0.5
    tied = (lead.abs() >= lead.abs().max() - 1e-9).nonzero()[:, 0]
    labels = (torch.arange(2 * len(source)) >= len(source)).float()
    code = tied[correlations(labels, torch.cat([source[:, tied], target[:, tied]]).double()).abs().argmax()]
    return int(code), -1 if lead[code] < 0 else 1


def _aucs(source: CodeValues, target: CodeValues) -> Float[Tensor, "n_codes"]:
    """For each code, the chance that a target's value is above a source's. A tie counts as half."""
    below = _doubled_ranks(target.T.contiguous(), among=source.T)
    return below.sum(dim=1).double() / (2 * len(source) * len(target))


def mpc(
    dictionary: Dictionary,
    concepts: list[ConceptRows],
    *,
    c: float = 1e-4,
    absolute: bool = True,
    exponentiate: bool = True,
    splits: int = 5,
    seed: int = 0,
    detail: bool = False,
) -> pd.DataFrame:
    """The mean Pearson correlation between each concept's supervised logit and the code matched to it.

    `mpc` is the paper's algorithm 1: probes, matching and scoring all use the same rows. `mpc_held_out` fits,
    matches and takes the sign on half of each concept's pairs, and scores on the rest. Both correlate a code
    with a probe and never with a label, so a dense code scores well on any words. `mpc_shuffled` and
    `mpc_held_out_shuffled` show how well: they are the same figures with the words shuffled among all pairs.
    To judge a dictionary, use `pair_auc`.

    Args:
        dictionary: The dictionary to score.
        concepts: From `capture_pairs`.
        c: The probes' inverse penalty, as in scikit-learn, on rows in raw units.
        absolute: Let a code match with either sign.
        exponentiate: Correlate with `exp(z)`, as the paper does for SAEs too. That favours codes of small
            spread; without it the metrics are called `mpc_linear`, and ignore a code's scale.
        splits: Random halvings to average over.
        seed: Fixes them, and the shuffle.
        detail: A row for each concept, with the `code` matched on all rows.
    """
    concepts = checked(concepts, ConceptRows, "capture_pairs")
    if len(concepts) > dictionary.n_codes or not c > 0:
        raise ValueError(
            f"Wanted c above 0 and a code for each concept, but c is {c} and {len(concepts)} concepts share "
            f"{dictionary.n_codes} codes."
        )
    check_count("splits", splits)
    sides = [side for concept in concepts for side in (concept.source, concept.target)]
    seen = torch.cat([as_seen(side) for side in sides])
    read = torch.cat([dictionary.read(side) for side in sides])
    halvings = [each.splits(0.5, splits, np.random.default_rng([seed, i])) for i, each in enumerate(concepts)]
    divisible = [i for i, halves in enumerate(halvings) if halves]
    names, metric = np.array([concept.name for concept in concepts]), "mpc" if exponentiate else "mpc_linear"
    tables = []
    for ending, order in (("", torch.arange(len(seen))), ("_shuffled", _shuffled_words(seen, seed))):
        # By side (fitted, scored), round (all rows, then each halving), concept and code.
        r = torch.empty(2, 1 + max(map(len, halvings)), len(concepts), dictionary.n_codes)
        for i, own in enumerate(order.split([2 * len(concept.source) for concept in concepts])):
            z, pairs = codes_of(dictionary, read[own]), np.arange(len(own) // 2)
            for turn, halves in enumerate([(pairs, pairs), *halvings[i]]):
                r[:, turn, i] = _probe_correlations(seen[own], z, halves, c, exponentiate)
        found, codes = _matched(r[0, 0].numpy(), r[1, 0].numpy(), absolute)
        tables.append(scores(metric + ending, names, found).assign(code=codes))
        if divisible:
            rounds = zip(*r[:, 1:, divisible].numpy(), strict=True)
            held_out = np.mean([_matched(fitted, scored, absolute)[0] for fitted, scored in rounds], axis=0)
            table = scores(f"{metric}_held_out{ending}", names[divisible], held_out)
            tables.append(table.assign(code=codes[divisible]))
    return summarised(pd.concat(tables), detail)


def _shuffled_words(rows: Float[Tensor, "n d_model"], seed: int) -> Tensor:
    """For each row, that of another word. Equal rows get the same one, so held-out words stay held out."""
    word = numbered(row.tobytes() for row in rows.detach().numpy())
    first = np.unique(word, return_index=True)[1]
    return torch.from_numpy(np.random.default_rng(seed + 0x5EED).permutation(first)[word])


def _probe_correlations(
    x: StreamRows, z: CodeValues, halves: tuple[np.ndarray, np.ndarray], c: float, exponentiate: bool
) -> Float[Tensor, "2 n_codes"]:
    """Each code's correlation, on both halves of the pairs, with a probe that is fitted on the first half."""
    n = len(x) // 2  # The sources come first, and then their targets.
    train, test = (torch.from_numpy(np.append(half, half + n)) for half in halves)
    kernels = wide_logistic.kernels(x[train], x[test])
    probe, found = wide_logistic.fit(kernels[0], train >= n, c), []
    for part, kernel in zip((train, test), kernels, strict=True):
        values = z[part.to(z.device)]
        # Correlation ignores a code's scale, so its highest value is taken out before it overflows.
        values = values.sub_(values.amax(dim=0)).expm1_() if exponentiate else values
        found.append(correlations(probe.logits(kernel), values).cpu())
    return torch.stack(found)


def _matched(on_fit: np.ndarray, on_test: np.ndarray, absolute: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each concept's test correlation with the code, and the sign, that fitting gives it; and that code."""
    pairing = linear_sum_assignment(np.abs(on_fit) if absolute else on_fit, maximize=True)
    return on_test[pairing] * (np.sign(on_fit[pairing]) if absolute else 1), pairing[1]


def rank_fraction(
    dictionary: Dictionary, concepts: list[ConceptRows], *, k: int = 32, detail: bool = False
) -> pd.DataFrame:
    """The paper's algorithm 2: of the `k` codes that differ most within a pair, the share that change rank.

    A change is significant above 0.1, 0.2, ... 0.5 in percentile rank among a row's codes, and the five
    shares are averaged. Equal codes share their mean rank. GroupNorm is ranked group by group. The paper
    takes lower as better, though codes that ignore the text would score 0.
    """
    concepts, groups = checked(concepts, ConceptRows, "capture_pairs"), dictionary.n_groups
    size, found = dictionary.n_codes // groups, []
    for concept in concepts:
        z = torch.stack([codes_of(dictionary, concept.source), codes_of(dictionary, concept.target)])
        source, target = rearrange(z, "side pair (group code) -> side (pair group) code", group=groups)
        chosen = (source - target).abs().topk(min(size, max(1, check_count("k", k) // groups)), dim=1).indices
        before, after = (_doubled_ranks(side.gather(1, chosen), among=side) for side in (source, target))
        change = (before - after).abs().cpu().double() / (2 * size)
        found.append(np.mean([(change > threshold).double().mean() for threshold in _THRESHOLDS]))
    return summarised(scores("rank_fraction", [concept.name for concept in concepts], found), detail)


def _doubled_ranks(values: Float[Tensor, "n k"], among: Float[Tensor, "n m"]) -> Int[Tensor, "n k"]:
    """For each value, twice the number of smaller entries in that row of `among`, plus the equal ones."""
    ranked = sorted_rows(among)
    return torch.searchsorted(ranked, values) + torch.searchsorted(ranked, values, right=True)
