"""Line up clean and corrupted prompts, and list the patches to run."""

from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Int
from torch import Tensor

from tokmix_lens.core.checks import check_choice, is_integer
from tokmix_lens.core.messages import listing
from tokmix_lens.models.hosts.base import Host

TokenIds = list[list[int]]


class Run(NamedTuple):
    """One patched run: a pair, and the positions of its corrupted prompt that are patched."""

    column: Any
    pair: int
    positions: list[int]


def matches(good: TokenIds, bad: TokenIds, align: str | None) -> list[dict[int, int]]:
    """For each pair, the clean position that each corrupted one is patched from."""
    if align is not None:
        check_choice("align", align, ("start", "end"))
    if len(good) != len(bad):
        raise ValueError(
            f"There are {len(good)} clean prompts and {len(bad)} corrupted ones. Give them in pairs."
        )
    matched = []
    for i, (g, b) in enumerate(zip(good, bad, strict=True)):
        if len(g) != len(b) and align is None:
            raise ValueError(
                f"Pair {i} has {len(g)} clean tokens and {len(b)} corrupted ones, so their positions don't "
                "match. Reword it (tokenize shows the tokens), or match them with align='end' or "
                "align='start'."
            )
        shift = len(g) - len(b) if align == "end" else 0
        # The first position is unlike any other, so it is matched only with itself.
        matched.append(
            {p: p + shift for p in range(len(b)) if 0 <= p + shift < len(g) and (p == 0) == (p + shift == 0)}
        )
    return matched


def from_first_difference(good: list[int], bad: list[int], match: dict[int, int]) -> dict[int, int]:
    """Without the positions at which the two runs are still the same."""
    n_same = len(commonprefix([good, bad]))  # noqa: RUF071
    return {p: q for p, q in match.items() if p != q or p >= n_same}


def runs_for(positions: Any, matched: list[dict[int, int]], lengths: list[int], from_end: bool) -> list[Run]:
    """The runs that `positions=` asks for."""
    if isinstance(positions, str):
        check_choice("positions", positions, ("each", "all", "last"))
        if positions == "all":
            return [Run("all", pair, list(match)) for pair, match in enumerate(matched)]
        if positions == "each":
            return [
                Run(p - from_end * lengths[pair], pair, [p])
                for pair, match in enumerate(matched)
                for p in match
            ]
    picks = [-1] if isinstance(positions, str) else list(dict.fromkeys(np.atleast_1d(positions).tolist()))
    if not picks or not all(map(is_integer, picks)):
        raise ValueError(f"positions must be 'each', 'all', 'last' or token indices, but is {positions!r}.")
    runs = [Run(p, pair, [p + n * (p < 0)]) for p in picks for pair, n in enumerate(lengths)]
    if absent := [run for run in runs if run.positions[0] not in matched[run.pair]]:
        raise ValueError(
            f"Pair {absent[0].pair} has no position {absent[0].column} in both prompts. Check positions= and "
            "align=."
        )
    return runs


def answer_ids(host: Host, answers: Any, n: int) -> Int[Tensor, "n 2"]:
    """Each pair's right and wrong token."""
    table = np.atleast_2d(np.array(answers.tolist() if hasattr(answers, "tolist") else answers, dtype=object))
    if table.shape not in ((1, 2), (n, 2)):
        raise ValueError(
            f"answers must be one (right, wrong) pair or {n} of them, but has shape {table.shape}."
        )
    ids = []
    for answer in table.ravel():
        text = isinstance(answer, str) and host.tokenizer is not None
        found = host.tokenizer(answer, add_special_tokens=False)["input_ids"] if text else [answer]
        if len(found) != 1 or not is_integer(found[0]) or not 0 <= found[0] < host.n_vocab:
            pieces = f", which is {listing(host.vocabulary.table(found)['token'])}" if text else ""
            raise ValueError(
                f"Each answer must be one token, but one is {answer!r}{pieces}. Mind the leading space, or "
                "give an id."
            )
        ids.append(found[0])
    return rearrange(torch.tensor(ids), "(pair answer) -> pair answer", answer=2).expand(n, 2)
