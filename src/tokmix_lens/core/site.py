"""Names for places in the residual stream."""

import re
from typing import Any

from tokmix_lens.core.checks import is_integer

Site = int | str
"""A block's output by its zero-based number, `"embed"` (block 0's input) or `"final"` (the head's input)."""

_BLOCK_HOOK = re.compile(r"blocks\.(\d+)\.hook_(resid_pre|in|resid_post|out)")
_FINAL = ("final", "unembed.hook_in", "ln_final.hook_out")


def parse_site(site: Any, n_layers: int | None) -> Site:
    """The one spelling of a site. Without `n_layers` a block number stays as it is."""
    if is_integer(site):
        block = int(site)
    elif isinstance(site, str) and site in _FINAL:
        return "final"
    elif isinstance(site, str) and site == "embed":
        return site
    elif isinstance(site, str) and (match := _BLOCK_HOOK.fullmatch(site)):
        block = int(match[1]) - (match[2] in ("resid_pre", "in"))
        if block < 0:
            return "embed"
    else:
        raise ValueError(
            f"{site!r} is not a residual-stream site. Use a block number, 'blocks.N.hook_resid_post', "
            "'blocks.N.hook_resid_pre', 'embed' or 'final'."
        )
    if n_layers is None:
        return block
    if not -n_layers <= block < n_layers:
        raise ValueError(
            f"Site {site!r} is out of range: the model has {n_layers} blocks. "
            f"Use 0 to {n_layers - 1}, -{n_layers} to -1, 'embed' or 'final'."
        )
    return block % n_layers


def hook_name(site: Site) -> str:
    """The name by which every TransformerLens model knows a site."""
    if isinstance(site, int) and site < 0:
        raise ValueError(f"Site {site} counts from the last block, so it needs a model. Use add_hook(hook).")
    names: dict[Site, str] = {"embed": "blocks.0.hook_resid_pre", "final": "unembed.hook_in"}
    return names.get(site, f"blocks.{site}.hook_resid_post")


def depth(site: Site) -> float:
    """Sort key that puts sites in the order in which a forward pass reaches them."""
    return {"embed": -1, "final": float("inf")}[site] if isinstance(site, str) else site
