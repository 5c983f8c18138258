"""What a training step reads: the weights being trained, and one batch."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tokmix_lens.conca.config import EPSILON, ConCAConfig
from tokmix_lens.core.kernels import product
from tokmix_lens.core.torchrun import Ranks


class Weights(NamedTuple):
    """The trained tensors, or their gradients."""

    encoder: Float[Tensor, "n_codes d_model+1"]
    """The last column is the bias."""
    gain: Float[Tensor, "n_codes"]
    shift: Float[Tensor, "n_codes"]
    decoder: Float[Tensor, "n_codes d_model"]
    offset: Float[Tensor, "d_model"]


class Batch(NamedTuple):
    """One rank's share of a step's rows. The first `n_penalised` of them bear the penalty."""

    rows: Float[Tensor, "n d_model"]
    n_penalised: int
    moments: tuple[Float[Tensor, "d_model"], Float[Tensor, "d_model d_model"]] | None = None
    """For BatchNorm: the mean and covariance of the whole batch, from which every code's follow."""
    kept: Bool[Tensor, "n n_codes"] | None = None
    """For Dropout: the codes that stay."""


def initial_weights(config: ConCAConfig, d_model: int) -> Weights:
    """Random unit vectors, on the CPU so that a seed means the same everywhere."""
    generator = torch.Generator().manual_seed(config.seed)

    def unit_vectors() -> Tensor:
        return torch.nn.functional.normalize(torch.randn(config.width, d_model, generator=generator), dim=1)

    decoder = unit_vectors()
    encoder = torch.nn.functional.pad(decoder if config.tied else unit_vectors(), (0, 1))
    decoder *= config.decoder_length(d_model)
    gain, shift = torch.ones(config.width), torch.zeros(config.width)
    if config.affine and config.n_groups and config.bias_init:
        bias = torch.randn(config.n_groups, config.width // config.n_groups, generator=generator)
        encoder[:, -1] = config.bias_init * normalise_groups(bias.flatten(), config.n_groups)
        gain, shift = gain * math.hypot(1, config.bias_init), -encoder[:, -1]
    return Weights(encoder, gain, shift, decoder, torch.zeros(d_model))


def share_of(rows: Float[Tensor, "batch d_model"], config: ConCAConfig, ranks: Ranks, step: int) -> Batch:
    """This rank's part of a whole batch. The ranks' gradients add up to those of one process."""
    mine = slice(ranks.rank, None, ranks.size)
    batch = Batch(rows[mine], len(range(config.n_penalised)[mine]))
    if config.normalises_by_batch:
        mean = rows.mean(dim=0)
        centred = batch.rows - mean
        covariance = product(centred.T, centred) / len(rows)
        ranks.add(covariance)
        return batch._replace(moments=(mean, covariance))
    if config.norm == "dropout":
        # A CPU generator reads only the low 32 bits of its seed.
        generator = torch.Generator(rows.device).manual_seed((config.seed * 2654435761 + step) % 2**32)
        draws = torch.rand(len(rows), config.width, generator=generator, device=rows.device)
        return batch._replace(kept=draws[mine] >= config.dropout)
    return batch


def normalise_groups(
    codes: Float[Tensor, "*batch n_codes"], n_groups: int
) -> Float[Tensor, "*batch n_codes"]:
    """LayerNorm within each of `n_groups` runs of codes. With none, the codes stay as they are."""
    if not n_groups:
        return codes
    grouped = codes.unflatten(-1, (n_groups, -1))
    return torch.nn.functional.layer_norm(grouped, grouped.shape[-1:], eps=EPSILON).flatten(-2)
