"""The ConCA paper's objective: the squared error, plus `alpha` times a surrogate for each `exp(code)`."""

import math

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize, pad

from tokmix_lens.activations.rows import StreamRows
from tokmix_lens.conca import surrogate_penalties
from tokmix_lens.conca.conca_dictionary import normalise_groups
from tokmix_lens.conca.objective import Batch, Objective, Weights
from tokmix_lens.conca.surrogate_collapsed_step import collapsed_step
from tokmix_lens.conca.surrogate_plain_step import plain_step
from tokmix_lens.dictionaries.autoencoder import CodeValues


class Surrogate(Objective):
    """It starts from random unit vectors, and sees outsized rows whole so as to learn to rebuild them."""

    def initial_weights(self, sample: StreamRows) -> Weights:
        config, generator = self.config, torch.Generator().manual_seed(self.config.seed)

        def unit_vectors() -> Tensor:
            return normalize(torch.randn(config.width, self.d_model, generator=generator), dim=1)

        decoder = unit_vectors()
        encoder = pad(decoder if config.tied else unit_vectors(), (0, 1))
        decoder *= self._decoder_length()
        gain, shift = torch.ones(config.width), torch.zeros(config.width)
        if config.affine and config.n_groups and config.bias_init:
            bias = torch.randn(config.width, generator=generator)
            encoder[:, -1] = config.bias_init * normalise_groups(bias, config.n_groups)
            gain, shift = gain * math.hypot(1, config.bias_init), -encoder[:, -1]
        return Weights(encoder, gain, shift, decoder, torch.zeros(self.d_model))

    def rates(self) -> dict[str, float]:
        affine = {"gain": 1.0, "shift": 1.0} if self.config.affine and self.config.norm != "dropout" else {}
        return {"encoder": 1.0, "decoder": self._decoder_length(), "offset": 1.0} | affine

    def gradients(self, weights: Weights, batch: Batch, out: Weights, half: bool) -> Float[Tensor, "2"]:
        step = plain_step if self.holds_all_codes() else collapsed_step
        return step(weights, batch, self.config, out, half)

    def penalty(self, z: CodeValues) -> Tensor:
        return surrogate_penalties.penalty(self.config.surrogate, z)

    def holds_all_codes(self) -> bool:
        """Whether the step is the plain one, as named or as the faster. It is not timed, so runs repeat."""
        config, d_model = self.config, self.d_model
        if config.step != "auto" or config.norm == "dropout":
            return config.step != "collapsed"
        # In multiply-adds, as measured: the elementwise work on one entry, and the launches for one group.
        sweep, launch = (400, 2e7) if self.device == "cpu" else (12000, 3e11)
        rows, penalised = config.batch_size / self.n_ranks, config.n_penalised / self.n_ranks
        width, groups = config.width, max(1, config.n_groups)
        variances = 3 * d_model**2 if config.norm == "batch" else 0
        plain = width * (rows * (5 * d_model + sweep) + sweep * d_model + variances)
        collapsed = width * (d_model * (5 * d_model + 2.5 * sweep) + penalised * (2 * d_model + sweep / 3))
        collapsed += groups * (rows * d_model * (4 * d_model + sweep / 2) + launch) - launch
        return plain <= collapsed

    def why_not_finite(self, error: float, penalty: float) -> str:
        overflow = self.config.surrogate == "exp" and 0 < error < math.inf and not math.isfinite(penalty)
        return "exp(z) overflowed" if overflow else super().why_not_finite(error, penalty)

    def remedies(self) -> str:
        scaling = "" if self.config.standardise else ", or set standardise=True"
        bounding = ", set clip, or use surrogate='softplus'" if self.config.surrogate == "exp" else ""
        return super().remedies() + scaling + bounding

    def _decoder_length(self) -> float:
        """The first length of decoder vectors, at which reconstructions are about as long as their rows."""
        return 1.0 if self.config.unit_decoder else min(1.0, self.d_model / self.config.width)
