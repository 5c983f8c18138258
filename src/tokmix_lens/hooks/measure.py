"""Measure a model's origin: its fingerprints, its final norm and the typical length of its stream."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from tokmix_lens.core.origin import Origin, sketch
from tokmix_lens.core.site import Site
from tokmix_lens.core.unembedding import fold_head
from tokmix_lens.hooks.batches import pad, read_sites
from tokmix_lens.hooks.hosts.base import Host
from tokmix_lens.hooks.hosts.nnsight import outside_trace
from tokmix_lens.hooks.prompts import first_token

# Saved strengths and fingerprints depend on this text and on the ids below, so they never change.
NEUTRAL_TEXT = (
    "The library on the corner opens at nine and closes at six. On Tuesday a van brought four boxes of "
    "books, which were counted, entered in the catalogue and put on the shelves near the window. Two "
    "students asked where the maps are kept."
)
_FINGERPRINT_TOKENS = 48


class FinalNorm(NamedTuple):
    """`normalise(x) * gain + bias`, where a `"layer"` norm centres first and an `"rms"` one does not."""

    kind: str
    gain: Float[Tensor, "d_model"]
    bias: Float[Tensor, "d_model"]


def model_origin(host: Host) -> tuple[Origin, FinalNorm | None]:
    """The part of an origin that all sites share. It is measured again only when the weights change."""
    stamp = (host.folded, [_stamp(weight) for weight in host.network.parameters()])
    if host.measured.get("stamp") != stamp:
        head = host.head()
        with _undisturbed(host):
            norm = _read_final_norm(host, head)
        rows = head[torch.linspace(0, min(len(head), 1024) - 1, 16).long()].float().cpu()
        rows = fold_head(rows, norm.gain, norm.kind == "layer") if norm else rows - rows.mean(dim=0)
        columns = head[:, :8].float()
        centred = bool(columns.mean(dim=0).abs().max() < 1e-5 * columns.std())
        origin = Origin(
            model=host.name,
            n_layers=host.n_layers,
            d_model=host.d_model,
            dtype=str(head.dtype).removeprefix("torch."),
            processing="processed" if host.folded or centred else "raw",
            norm=norm.kind if norm else None,
            head_fingerprint=sketch(rows, 4),
        )
        host.measured = {"stamp": stamp, "model": (origin, norm)}
    return host.measured["model"]


def site_origins(host: Host, sites: Sequence[Site]) -> dict[Site, Origin]:
    """The origin of each site, from one short pass that stops at the deepest one not yet measured."""
    shared, norm = model_origin(host)
    tokenizer = host.tokenizer
    missing = [site for site in sites if (site, id(tokenizer)) not in host.measured]
    if missing:
        fixed = [(7 + 37 * i * i) % min(host.n_vocab, 1024) for i in range(_FINGERPRINT_TOKENS)]
        neutral = fixed
        if tokenizer is not None:
            words = tokenizer(NEUTRAL_TEXT, add_special_tokens=False)["input_ids"]
            neutral = [token for token in (first_token(tokenizer), *words) if token < host.n_vocab]
        rows = [fixed[: host.n_ctx], neutral[: host.n_ctx]]
        tokens, streams = pad(rows, "right"), {}

        def keep(site: Site, stream: Tensor) -> None:
            streams[site] = stream.float().cpu()

        # "final" changes with weight processing, so the last block stands in for its fingerprint.
        stand_in = {site: host.n_layers - 1 if site == "final" else site for site in missing}
        with _undisturbed(host):
            read_sites(host, tokens, None, [*missing, *stand_in.values()], keep)
        for site in missing:
            origin = replace(shared, site=site)
            text = origin.as_seen(streams[site][1, 1 : len(rows[1])])
            marks = shared.as_seen(streams[stand_in[site]][0, 1 : len(rows[0])])
            origin = replace(
                origin,
                typical_norm=float(text.norm(dim=1).quantile(0.5)),
                centred=origin.ignores_mean and _is_centred(streams[site][0]),
                stream_fingerprint=sketch(torch.nn.functional.normalize(marks, dim=1), 1),
            )
            if site == "final" and norm is not None:
                origin = replace(origin, gain=tuple(norm.gain.tolist()), bias=tuple(norm.bias.tolist()))
            host.measured[site, id(tokenizer)] = origin
    return {site: host.measured[site, id(tokenizer)] for site in sites}


def check_belongs(host: Host, origin: Origin, what: str) -> None:
    """Refuse a model that is not the one that `origin` came from."""
    here = model_origin(host)[0]
    if origin.site is not None and origin.n_layers == host.n_layers:
        here = site_origins(host, [origin.site])[origin.site]
    origin.check_model(here, what, "Pass the model that it was made on.")


def _is_centred(rows: Float[Tensor, "pos d_model"]) -> bool:
    return bool((rows.mean(dim=1) / rows.std(dim=1)).abs().median() < 1e-3)


def _stamp(weight: Tensor) -> tuple[Any, ...]:
    """Cheap signs of a change. Edits through `.data` leave the version alone, so two values are read too."""
    readable = weight.numel() and not weight.is_meta and type(weight) is torch.nn.Parameter
    corners = [weight.data[(end,) * weight.ndim].item() for end in (0, -1)] if readable else None
    return weight.data_ptr(), weight.is_inference() or weight._version, corners


def _read_final_norm(host: Host, head: Tensor) -> FinalNorm | None:
    """Read gain and bias off the norm's outputs, since models store them differently (Gemma: 1 + w)."""
    module = host.final_norm
    if module is None:
        return None
    x = torch.where(
        torch.arange(host.d_model) % 2 == 0, 128.0, -128.0
    )  # Large, so that epsilon plays no part.
    inputs = torch.stack([x, -x, torch.full_like(x, 128.0)])[None].to(head)
    plus, minus, flat = module(inputs)[0].float().cpu()
    bias = (plus + minus) / 2
    centres = bool((flat - bias).norm() < 0.1 * (plus - bias).norm())
    x = x - x.mean() if centres else x
    gain = (plus - minus) / 2 / (x / x.square().mean().sqrt())
    if not centres and (flat - bias - gain).norm() > 0.1 * gain.norm():
        raise ValueError(
            f"The final norm must be a LayerNorm or an RMSNorm, but {type(module).__name__} acts as neither. "
            "Name the right module: attach(model, blocks=..., final_norm=...)."
        )
    return FinalNorm("layer" if centres else "rms", gain, bias)


@contextmanager
def _undisturbed(host: Host) -> Iterator[None]:
    """Set aside everyone's hooks, so that what is measured is the model itself."""
    tables = [t for m in host.hookable() for t in (m._forward_hooks, m._forward_pre_hooks) if t]
    aside = {id(table): (table, table.copy()) for table in tables}
    try:
        for table in tables:
            table.clear()
        full_precision = torch.autocast(host.device.type, enabled=False)
        with torch.no_grad(), full_precision, host.evaluating(), outside_trace(host.network):
            yield
    finally:
        for table, hooks in aside.values():
            table.update(hooks)
