"""The training step as the paper states it, by autograd through a `[batch, n_codes]` array."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from tokmix_lens.conca.config import EPSILON, ConCAConfig
from tokmix_lens.conca.surrogates import penalty
from tokmix_lens.conca.weights import Batch, Weights, normalise_groups


def plain_step(
    weights: Weights, batch: Batch, config: ConCAConfig, out: Weights, half: bool = False
) -> Float[Tensor, "2"]:
    """Write this batch's gradients to `out`. Returns its part of the mean error and of the mean penalty."""
    with torch.enable_grad():
        leaves = Weights(*(weight.detach().requires_grad_() for weight in weights))
        with torch.autocast(batch.rows.device.type, torch.bfloat16, enabled=half):
            z = _normalised(leaves.encoder, batch, config)
            z = z if config.norm == "dropout" else torch.addcmul(leaves.shift, z, leaves.gain)
            decoded = z @ leaves.decoder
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
            variance = (weight @ covariance * weight).sum(dim=1)
        return (batch.rows - mean) @ weight.T * (variance + EPSILON).rsqrt()
    codes = functional.linear(batch.rows, weight, bias)
    if batch.kept is not None:
        return codes * batch.kept / (1 - config.dropout)
    return normalise_groups(codes, config.n_groups)
