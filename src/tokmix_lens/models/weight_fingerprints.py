"""Read a model's weights: whether they have changed, and samples of them that are the same on every host."""

import math
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from tokmix_lens.models.hosts.base import Host, weight_of
from tokmix_lens.models.hosts.compile_and_peft import adapter_settings, class_names, is_adapted, response

_READ_WHOLE = 2**15
# Saved fingerprints depend on this and on the pattern in `_sums`, so they never change.
_SAMPLED_INPUTS = 16


class Norm(NamedTuple):
    """`normalise(x) * gain + bias`, where a `"layer"` norm centres first and an `"rms"` one does not."""

    kind: str
    gain: Float[Tensor, "d_model"]
    bias: Float[Tensor, "d_model"]


def read_norm(module: nn.Module, width: int, like: Tensor) -> Norm | None:
    """Read gain and bias off a norm's outputs, since models store them differently (Gemma: 1 + w)."""
    x = torch.where(torch.arange(width) % 2 == 0, 128.0, -128.0)  # Large, so that epsilon plays no part.
    inputs = torch.stack([x, -x, torch.full_like(x, 128.0)])[None].to(like)
    plus, minus, flat = module(inputs)[0].float().cpu()
    bias = (plus + minus) / 2
    centres = bool((flat - bias).norm() < 0.1 * (plus - bias).norm())
    x = x - x.mean() if centres else x
    gain = (plus - minus) / 2 / (x / x.square().mean().sqrt())
    if not centres and (flat - bias - gain).norm() > 0.1 * gain.norm():
        return None
    return Norm("layer" if centres else "rms", gain, bias)


def weights_stamp(host: Host) -> list[Any]:
    """Cheap signs of the state of a model's weights, which differ once weights or adapters do.

    An edit through `.data` leaves a tensor's version alone, so values are read too: all of a small tensor,
    and of a large one the first row and column, one of which any edit of a whole row or column crosses.
    """
    facts: list[Any] = [host.folded, adapter_settings(host.network)]
    values: dict[Any, list[Tensor]] = {}
    for weight in host.network.parameters():
        version = weight.is_inference() or weight._version
        facts.append((weight.data_ptr(), weight.dtype, weight.shape, version))
        if type(weight) is nn.Parameter and not weight.is_meta:
            data = weight.data
            is_small = data.ndim < 2 or data.numel() <= _READ_WHOLE
            parts = [data] if is_small else [data[..., 0, :], data[..., 0]]
            values.setdefault((data.device, data.dtype), []).extend(part.reshape(-1) for part in parts)
    return facts + [torch.cat(parts).view(torch.uint8).cpu().numpy().tobytes() for parts in values.values()]


def weight_fingerprint(host: Host) -> dict[str, list[float]]:
    """`Origin.weight_fingerprint`. A part that a host can't show as plain numbers is left out."""
    found = {}
    for index in range(host.n_layers):
        parts = host.block_parts(index)
        for part in ("attention_in", "attention_out", "mlp_in", "mlp_out"):
            layers = [_sampled(layer) for layer in parts[part]]
            sampled = [layer for layer in layers if layer is not None]
            if len(sampled) < len(layers) or len({layer.d_in for layer in sampled}) != 1:
                continue
            rows, d_in = torch.cat([layer.rows for layer in sampled], dim=1), sampled[0].d_in
            # An adapter's share is computed, and so rounded more often than a stored weight.
            size = rows.double().norm().item() + 2 * math.hypot(*(layer.adapted for layer in sampled))
            found[f"{index}.{part}.{d_in}x{rows.shape[1]}"] = _short([*_sums(rows, part).tolist(), size])
            for module in parts.get(part.replace("_in", "_norm"), ()) if part.endswith("_in") else ():
                if d_in == host.d_model and (norm := read_norm(module, d_in, sampled[0].rows)):
                    found[f"{index}.{part}"] = _short(norm.gain[_inputs(d_in)].tolist())
    return found


class _Sampled(NamedTuple):
    rows: Float[Tensor, "sampled d_out"]
    d_in: int
    adapted: float = 0.0
    """The length of what an adapter adds to the rows."""


def _inputs(d_in: int) -> Int[Tensor, "sampled"]:
    return torch.arange(_SAMPLED_INPUTS) * d_in // _SAMPLED_INPUTS


def _sampled(layer: Any) -> _Sampled | None:
    """The weights from a few of a layer's inputs to all of its outputs."""
    matrix = layer
    if not isinstance(layer, Tensor):
        base = layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer
        base = getattr(base, "original_module", base)
        names = class_names(base)
        if not names & {"Linear", "Conv1D"} or type(base.weight) not in (nn.Parameter, Tensor):
            return None
        matrix = weight_of(base) if "Conv1D" in names else weight_of(base).T
    if not matrix.is_floating_point() or matrix.element_size() < 2 or not matrix.numel():  # Quantised.
        return None
    inputs = _inputs(len(matrix)).to(matrix.device)
    if isinstance(layer, Tensor) or not is_adapted(layer):
        return _Sampled(matrix[inputs], len(matrix))
    rows = response(layer, nn.functional.one_hot(inputs, len(matrix)).to(matrix))
    return _Sampled(rows, len(matrix), (rows.double() - matrix[inputs]).norm().item())


def _sums(rows: Float[Tensor, "sampled d_out"], part: str) -> Float[Tensor, "sampled"]:
    """One number for each input. Hosts may reorder a reading layer's outputs, and centre a writer's."""
    rows = rows.cpu().double()
    if part.endswith("_in"):
        return rows.sum(dim=1)
    pattern = torch.cos(torch.arange(1, rows.shape[1] + 1, dtype=torch.float64) ** 2 * math.sqrt(2))
    return rows @ (pattern - pattern.mean()) / pattern.std()


def _short(values: list[float]) -> list[float]:
    return [float(f"{value:.5g}") for value in values]
