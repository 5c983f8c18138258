"""ConCA's loss as the paper writes it, from torch's own layers. Tests and benchmarks hold the steps to it."""

import torch
from torch.nn import functional

SURROGATES = {
    "softplus": functional.softplus,
    "elu": functional.elu,
    "selu": functional.selu,
    "exp": torch.exp,
}


def codes(weights, rows, config, kept=None):
    encoder, gain, shift, _, _ = weights
    z = functional.linear(rows, encoder[:, :-1], encoder[:, -1])
    if config.norm == "layer":
        return functional.layer_norm(z, z.shape[1:], gain, shift)
    if config.norm == "group":
        return functional.group_norm(z, config.groups, gain, shift)
    if config.norm == "batch":
        return functional.batch_norm(z, None, None, gain, shift, training=True)
    return z * kept / (1 - config.dropout)


def terms(weights, rows, config, kept=None):
    """The mean squared error of a row, and its mean penalty."""
    z = codes(weights, rows, config, kept)
    error = (z @ weights[3] + weights[4] - rows).square().sum(dim=1).mean()
    penalised = z if config.penalty_rows is None else z[: config.penalty_rows]
    return error, SURROGATES[config.surrogate](penalised).abs().sum(dim=1).mean()
