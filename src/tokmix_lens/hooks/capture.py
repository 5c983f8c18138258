"""Capture the residual stream for a set of texts."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, overload

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tokmix_lens.activations.rows import Activations
from tokmix_lens.core.checks import check_choice, check_finite, listing
from tokmix_lens.core.site import Site, parse_site
from tokmix_lens.hooks.attach import hooked, host_of
from tokmix_lens.hooks.batches import batches, read_sites
from tokmix_lens.hooks.hook import Hook, Stream
from tokmix_lens.hooks.hosts.base import Host
from tokmix_lens.hooks.measure import site_origins
from tokmix_lens.hooks.prompts import Texts, encode
from tokmix_lens.hooks.slots import attached

POOLS = ("last", "mean", "tokens")


@overload
def capture(model: Any, texts: Texts, site: Site, **options: Any) -> Activations: ...
@overload
def capture(model: Any, texts: Texts, site: list[Any] | range, **options: Any) -> dict[Site, Activations]: ...
def capture(  # type: ignore[misc]
    model: Any,
    texts: Texts,
    site: Site | Iterable[Site],
    *,
    pool: str = "last",
    chat: bool = False,
    bos: bool = True,
    max_length: int | None = None,
    include_first: bool = False,
    hooks: Sequence[Hook] = (),
    batch_tokens: int | None = None,
    progress: bool = True,
) -> Activations | dict[Site, Activations]:
    """Run texts through a model as far as the deepest site, and keep the stream there.

    Attached hooks act, and what is kept is the stream after them.

    Args:
        model: A model from any host.
        texts: Strings, conversations (lists of messages), or lists of token ids, which are used as they are.
        site: One site, or a list of them for a dict keyed as you spelt them.
        pool: A row for each text, from its `"last"` token or the `"mean"` of its tokens; or all `"tokens"`.
        chat: Put each string in the model's chat template, as a user's turn.
        bos: Start each text with exactly one BOS. A chat template's own first token counts as one.
        max_length: Cut texts to this many tokens; by default the model's context. Cutting is reported.
        include_first: Keep the first position, with its outsized norm, in `"mean"` and `"tokens"`.
        hooks: Hooks for this call only.
        batch_tokens: The most tokens in a batch, padding included. Lower it to save memory.
        progress: Show a bar when the job takes more than a second.
    """
    check_choice("pool", pool, POOLS)
    host = host_of(model)
    names = parse_sites(host, site)
    sites = list(dict.fromkeys(names.values()))
    rows, n_truncated, settings = encode(host, texts, chat=chat, bos=bos, max_length=max_length)
    start = 0 if include_first or pool == "last" else 1
    if short := [i for i, row in enumerate(rows) if len(row) <= start]:
        raise ValueError(
            f"pool={pool!r} leaves out the first position, and rows {listing(short)} have no other. "
            "Keep bos=True, or pass include_first=True."
        )
    origins = site_origins(host, sites)
    index = _index(rows, pool, start)
    text_of_row = torch.tensor(index["text"].to_numpy())
    first_row = torch.searchsorted(text_of_row, torch.arange(len(rows)))
    kept = {s: torch.empty(len(index), host.d_model, dtype=torch.float32, device="cpu") for s in sites}

    with hooked(model, hooks), torch.no_grad(), host.evaluating():
        acting = [repr(hook) for hook in attached(host)]
        for tokens, prompt in batches(
            host, rows, "right", batch_tokens, progress="capture" if progress else None
        ):
            counted = tokens.mask.bool()
            counted[:, :start] = False
            target = first_row[prompt.rows]
            if pool == "tokens":
                target = (target[:, None] + counted.cumsum(dim=1) - 1)[counted]

            def keep(at: Site, stream: Stream, counted: Tensor = counted, target: Tensor = target) -> None:
                kept[at][target] = _pooled(stream, counted.to(stream.device), pool).cpu()

            read_sites(host, tokens, prompt, sites, keep)

    data = {"n_texts": len(rows), "sha256": hashlib.sha256(repr(rows).encode()).hexdigest(), "hooks": acting}
    results = {}
    for at, tensor in kept.items():
        check_finite(tensor, f"The activations at site {at!r}")
        origin = replace(origins[at], tokenisation=settings | {"pool": pool}, data=data)
        results[at] = Activations(tensor, origin, pool, index, n_truncated)
    return {name: results[at] for name, at in names.items()} if is_many(site) else results[sites[0]]


def is_many(site: Any) -> bool:
    """Whether `site=` is a collection of sites."""
    return isinstance(site, Iterable) and not isinstance(site, str)


def parse_sites(host: Host, site: Any) -> dict[Site, Site]:
    """Map each site as the user spelt it to its one spelling."""
    names = (site.tolist() if hasattr(site, "tolist") else list(site)) if is_many(site) else [site]
    if not names:
        raise ValueError("The list of sites is empty. Give at least one, such as site=0.")
    return {name: parse_site(name, host.n_layers) for name in names}


def _index(rows: list[list[int]], pool: str, start: int) -> pd.DataFrame:
    if pool != "tokens":
        return pd.DataFrame({"text": np.arange(len(rows))})
    return pd.DataFrame(
        {
            "text": np.repeat(np.arange(len(rows)), [len(row) - start for row in rows]),
            "position": np.concatenate([np.arange(start, len(row)) for row in rows]),
            "token_id": np.concatenate([row[start:] for row in rows]),
        }
    )


def _pooled(stream: Stream, counted: Bool[Tensor, "batch pos"], pool: str) -> Float[Tensor, "n d_model"]:
    if pool == "tokens":
        return stream[counted].float()
    count = counted.sum(dim=1)
    if pool == "last":
        return stream[torch.arange(len(stream)), count - 1].float()
    return torch.where(counted[..., None], stream, 0).sum(dim=1, dtype=torch.float32) / count[:, None]
