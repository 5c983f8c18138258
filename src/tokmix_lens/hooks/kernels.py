"""Faster linear layers for our own passes on AMD processors.

Torch sends float32 products to MKL, which leaves AVX-512 unused there. oneDNN, which torch also ships,
uses it and is about twice as fast, at the same precision.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_FEWEST_TOKENS = 16
_SMALLEST_WEIGHT = 2**16


def fast_linear(device: torch.device, n_tokens: int) -> AbstractContextManager[Any]:
    """A context for one pass. It does nothing where it would not help, or where gradients are wanted."""
    helps = (
        device.type == "cpu"
        and n_tokens >= _FEWEST_TOKENS
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in _cpu_name()
    )
    return OneDnnLinear() if helps else nullcontext()


class OneDnnLinear(TorchFunctionMode):
    """Runs plain float32 `linear` and `addmm` calls on oneDNN, and everything else as usual."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if kwargs or (func is not nn.functional.linear and func is not torch.addmm):
            return func(*args, **kwargs or {})
        operands: Any = (args[1], args[2].T, args[0]) if func is torch.addmm else (*args, None)[:3]
        x, weight, bias = operands
        if not _suits(x, weight, bias):
            return func(*args)
        if not weight.T.is_contiguous():  # With gaps in the weight, oneDNN is a hundred times slower.
            weight = weight.contiguous()
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def _cpu_name() -> str:
    return torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return (
        not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        and all(type(t) in (Tensor, nn.Parameter) and t.dtype == torch.float32 for t in tensors)
        and all(t.is_cpu and t.layout == torch.strided for t in tensors)
        and weight.ndim == 2 <= x.ndim
        and weight.numel() >= _SMALLEST_WEIGHT
        and x.numel() > 0
        and (bias is None or bias.shape == weight.shape[:1])
    )
