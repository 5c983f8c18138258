"""Faster matrix products.

Torch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN, which torch also
ships, uses it and is about twice as fast, at the same precision.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_FEWEST_TOKENS = 16
_SMALLEST_WEIGHT, _LARGEST_WEIGHT = 2**16, 2**26


def fast_linear(device: torch.device, n_tokens: int) -> AbstractContextManager[Any]:
    """A context for one pass. It does nothing where it would not help, or where gradients are wanted."""
    helps = device.type == "cpu" and n_tokens >= _FEWEST_TOKENS and not torch.is_grad_enabled()
    return OneDnnLinear() if helps and _onednn_is_faster() else nullcontext()


def product(a: Float[Tensor, "m k"], b: Float[Tensor, "k n"], half: bool = False) -> Float[Tensor, "m n"]:
    """`a @ b` by the fastest kernel. `half`, for CUDA, rounds the operands to bfloat16 but not the sum."""
    if half:
        return torch.mm(_aligned(a), _aligned(b), out_dtype=torch.float32)[: len(a), : b.shape[1]]
    if len(a) >= _FEWEST_TOKENS and _suits(a, b.T, None) and _onednn_is_faster():
        columns = max(1, _LARGEST_WEIGHT // len(b))  # It works on a copy of the weight.
        parts = [_onednn(a, part.T, None) for part in b.split(columns, dim=1)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
    return a @ b


def multiplies_bfloat16(device: torch.device) -> bool:
    """Whether this is a GPU with bfloat16 products. `is_bf16_supported` wrongly says so of a T4 or V100."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def sorted_rows(matrix: Float[Tensor, "m n"]) -> Float[Tensor, "m n"]:
    """Each row in ascending order. On a CPU, numpy's sort is ten times as fast as torch's."""
    matrix = matrix.contiguous()
    return torch.from_numpy(np.sort(matrix.numpy())) if matrix.is_cpu else matrix.sort().values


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
        return _onednn(x, weight, bias)


def _aligned(matrix: Tensor) -> Tensor:
    """In bfloat16, padded with zeros to multiples of 8, without which tensor cores run at a fraction."""
    if matrix.stride(0) < matrix.stride(1):
        return _aligned(matrix.T).T
    rows, columns = matrix.shape
    if rows % 8 == columns % 8 == 0:
        return matrix.bfloat16()
    padded = matrix.new_zeros(rows + -rows % 8, columns + -columns % 8, dtype=torch.bfloat16)
    padded[:rows, :columns] = matrix
    return padded


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not weight.T.is_contiguous():  # With gaps in the weight, oneDNN is a hundred times slower.
        weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def _onednn_is_faster() -> bool:
    return bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu") and _has_amd_avx512()


@functools.cache
def _has_amd_avx512() -> bool:
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    return (
        "AMD" in name
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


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
