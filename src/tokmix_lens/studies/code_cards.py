"""Cards that describe a dictionary's codes: one in a notebook, or all in a page that can be searched."""

import os
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from tokmix_lens.core.checks import check_count
from tokmix_lens.core.views import View, check_page, chips, fragment, place, write_page
from tokmix_lens.dictionaries.dictionary import Codes, Dictionary
from tokmix_lens.evals.nearest_features import Space
from tokmix_lens.mixture.decomposition import decompose
from tokmix_lens.models.lm_head import unembedding
from tokmix_lens.steering.direction import Direction

_NEAREST = 3
_MOST_CARDS = 65_536


def show_concept(
    model: Any,
    dictionary: Dictionary,
    code: int,
    acts: Any,
    *,
    sae: Dictionary | None = None,
    contexts: int = 8,
    k: int = 8,
) -> View:
    """A code's card: its top contexts in `acts`, its vector as `k` tokens, and the nearest in `sae`."""
    [card], table = _cards(model, dictionary, [code], acts, sae=sae, contexts=contexts, k=k, progress=False)
    return View(card["html"], table)


def save_browser(
    model: Any,
    dictionary: Dictionary,
    acts: Any,
    path: str | os.PathLike[str],
    *,
    codes: Codes | None = None,
    sae: Dictionary | None = None,
    contexts: int = 5,
    k: int = 5,
    progress: bool = True,
) -> Path:
    """Write one page, which needs no network, with a card for each code and a search box.

    Args:
        model: The dictionary's model.
        dictionary: Any.
        acts: Activations of every token, in memory or on disk. The page quotes their texts.
        path: An `.html` file. An earlier page of ours is replaced.
        codes: By default all, up to 65,536.
        sae: Another dictionary of the same site, whose nearest features each card names.
        contexts: For each code.
        k: Tokens for each code.
        progress: Show a bar.
    """
    check_page(path)
    cards, _ = _cards(model, dictionary, codes, acts, sae=sae, contexts=contexts, k=k, progress=progress)
    title = f"{type(dictionary).__name__} codes: {place(dictionary.origin, dictionary.site)}"
    return write_page(path, "browser.html", title=title, cards=cards)


@torch.no_grad()
def _cards(
    model: Any,
    dictionary: Dictionary,
    codes: Codes | None,
    acts: Any,
    *,
    sae: Dictionary | None,
    contexts: int,
    k: int,
    progress: bool,
) -> tuple[list[dict[str, Any]], pd.DataFrame]:
    if not isinstance(dictionary, Dictionary):
        raise TypeError(
            f"Wanted a Dictionary, but got a {type(dictionary).__name__}. For an SAE, use from_sae_lens."
        )
    chosen = list(range(dictionary.n_codes) if codes is None else dictionary.check_codes(codes))
    if len(chosen) > _MOST_CARDS:
        raise ValueError(
            f"A page holds up to {_MOST_CARDS:,} codes, but there are {len(chosen):,}. Choose some with "
            "codes=."
        )
    check_count("k", k)
    site = dictionary.check(model).hook.site
    vectors = dictionary.vectors[chosen]
    nearest = [[]] * len(chosen) if sae is None else _nearest(dictionary, vectors, site, sae)
    table = dictionary.top_contexts(acts, model, codes, k=contexts, progress=progress)
    alive = [code for code, length in zip(chosen, vectors.norm(dim=1).tolist(), strict=True) if length > 0]
    decomposed = decompose(dictionary, unembedding(model), k, codes=alive, model=model) if alive else []
    directions = dict(zip(alive, decomposed, strict=True))
    rows: dict[int, list[Any]] = {code: [] for code in chosen}
    for row in table.to_dict("records"):
        rows[row["code"]].append(row)
    cards = [_card(c, directions.get(c), rows[c], near) for c, near in zip(chosen, nearest, strict=True)]
    return cards, table


def _nearest(dictionary: Dictionary, vectors: torch.Tensor, site: Any, sae: Dictionary) -> list[Any]:
    """For each of a dictionary's `vectors`, the nearest codes of `sae`, as pairs of code and cosine."""
    # Only this direction's site, width and origin count: they say which coordinates the vectors are in.
    space = Space(Direction(dictionary.decoder.norm(dim=0).cumsum(0), site, origin=dictionary.origin), sae)
    nearest: list[Any] = []
    for part in vectors.split(256):
        top = space.cosines(part).topk(min(_NEAREST, sae.n_codes))
        nearest += map(zip, top.indices.tolist(), top.values.tolist())
    return nearest


def _card(code: int, direction: Any, contexts: list[Any], nearest: Any) -> dict[str, Any]:
    """A code's markup, and what the page searches: all its `text`, and the `peaks` that rank it."""
    tokens = direction.tokens["token"].tolist() if direction else []
    peaks = " ".join([row["token"] for row in contexts] + tokens).lower()
    text = " ".join([peaks, *(row["before"] + row["token"] + row["after"] for row in contexts)]).lower()
    html = fragment("card", code, direction, direction and chips(direction.tokens), contexts, nearest)
    return {"code": code, "peaks": peaks, "text": text, "html": html}
