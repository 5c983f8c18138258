"""The training step as the paper states it, by autograd through a `[batch, n_codes]` array."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from tokmix_lens.conca.conca_dictionary import normalise_groups
from tokmix_lens.conca.config import EPSILON, ConCAConfig
from tokmix_lens.conca.objective import Batch, Weights
from tokmix_lens.conca.surrogate_penalties import penalty
from tokmix_lens.core.kernels import product


def plain_step(
    weights: Weights, batch: Batch, config: ConCAConfig, out: Weights, half: bool = False
) -> Float[Tensor, "2"]:
    """See `Objective.gradients`."""
    with torch.enable_grad():
        leaves = Weights(*(weight.detach().requires_grad_() for weight in weights))
        with torch.autocast(batch.rows.device.type, torch.bfloat16, enabled=half):
            z = _normalised(leaves.encoder, batch, config)
            z = z if config.norm == "dropout" else torch.addcmul(leaves.shift, z, leaves.gain)
            decoded = _times(z, leaves.decoder)
        error = (decoded + leaves.offset - batch.rows).square().sum() / config.batch_size
        cost = penalty(config.surrogate, z[: batch.n_penalised].to(error.dtype)).sum() / config.n_penalised
        gradients = torch.autograd.grad(error + config.alpha * cost, leaves, materialize_grads=True)
    for target, gradient in zip(out, gradients, strict=True):
        target.copy_(gradient)
    return torch.stack([error, cost]).detach()


def _normalised(
    encoder: Float[Tensor, "n_codes d_model+1"], batch: Batch, config: ConCAConfig
) -> Float[Tensor, "n n_codes"]:
    weight, bias = encoder[:, :-1], encoder[:, -1]
    if batch.moments is not None:
        mean, covariance = batch.moments
        with torch.autocast(encoder.device.type, enabled=False):
            variance = (_times(weight, covariance) * weight).sum(dim=1)
        return _times(batch.rows - mean, weight.T) * (variance + EPSILON).rsqrt()
    rows = batch.rows
    codes = _times(rows, weight.T) + bias if weight.is_cpu else functional.linear(rows, weight, bias)
    if batch.kept is not None:
        return codes * batch.kept / (1 - config.dropout)
    return normalise_groups(codes, config.n_groups)


def _times(a: Float[Tensor, "m k"], b: Float[Tensor, "k n"]) -> Float[Tensor, "m n"]:
    return _Product.apply(a, b) if a.is_cpu else a @ b


class _Product(torch.autograd.Function):
    """`product` with a gradient, since the fastest CPU kernel has none of its own."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return product(a, b)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        a, b = ctx.saved_tensors
        by_a = product(gradient, b.T) if ctx.needs_input_grad[0] else None
        # The left operand is copied to transpose it, so the smaller one goes there.
        return by_a, product(a.T, gradient) if a.numel() <= gradient.numel() else product(gradient.T, a).T
