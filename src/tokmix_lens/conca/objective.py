"""What each training objective provides, and what it is given: the weights being trained, and one batch."""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tokmix_lens.activations.rows import StreamRows
from tokmix_lens.conca.config import ConCAConfig
from tokmix_lens.core.kernels import product
from tokmix_lens.core.torchrun import Ranks
from tokmix_lens.dictionaries.autoencoder import CodeValues

Moments = tuple[Float[Tensor, "d_model"], Float[Tensor, "d_model d_model"]]
"""The mean and the covariance of some rows."""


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
    moments: Moments | None = None
    """For BatchNorm: those of the whole batch, from which every code's follow."""
    kept: Bool[Tensor, "n n_codes"] | None = None
    """For Dropout: the codes that stay."""


@dataclass(frozen=True)
class Objective(ABC):
    """All that differs between objectives. Rows and weights are standardised.

    A new one needs an entry in `training_state.OBJECTIVES`, and one for its own settings in `config.py`.
    """

    config: ConCAConfig
    d_model: int
    device: str = "cpu"
    n_ranks: int = 1

    shortens_outsized = False
    """Whether outsized rows are cut to the usual length, and left out of the dictionary's BatchNorm."""
    held_out_rows = sys.maxsize
    """About how many held-out rows the history's penalty is measured on."""

    @abstractmethod
    def initial_weights(self, sample: StreamRows) -> Weights:
        """On the CPU, so that a seed means the same everywhere."""

    @abstractmethod
    def rates(self) -> dict[str, float]:
        """The names of the weights that are trained, each with its factor on the learning rate."""

    @abstractmethod
    def gradients(self, weights: Weights, batch: Batch, out: Weights, half: bool) -> Float[Tensor, "2"]:
        """Write this batch's gradients to `out`. Returns its part of the mean error and penalty."""

    @abstractmethod
    def penalty(self, z: CodeValues) -> Tensor:
        """Terms that add up to the penalty of these rows, for the history."""

    def decoder(self, weights: Weights, encoder: Tensor, moments: Moments | None) -> tuple[Tensor, Tensor]:
        """The dictionary's decoder and offset, given its `encoder` with BatchNorm's scales folded in."""
        return weights.decoder, weights.offset

    def holds_all_codes(self) -> bool:
        """Whether `gradients` needs memory for a `[batch, n_codes]` array."""
        return False

    def why_not_finite(self, error: float, penalty: float) -> str:
        return "the loss or its gradient is not finite"

    def remedies(self) -> str:
        """What to try when a run diverges."""
        return f"Lower lr from {self.config.lr:g}"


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
