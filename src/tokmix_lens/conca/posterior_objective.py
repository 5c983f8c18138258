"""The default objective: each row's posterior over the codes should rest on a few of them.

Codes are BatchNorm's, with no gain or shift to learn, and the posterior is their softmax. The penalty is
`-logsumexp`, which falls only when some code stands far above its usual level. Codes compete for rows in
the softmax, which keeps them apart. Such an encoder is linear, so the best decoder has a closed form and
only the encoder is trained.
"""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize, pad

from tokmix_lens.activations.rows import StreamRows
from tokmix_lens.conca.objective import Batch, Moments, Objective, Weights
from tokmix_lens.core.kernels import product
from tokmix_lens.dictionaries.autoencoder import CodeValues

_SHARPNESS = 3.0  # The posterior's logits, in standard deviations of a code.
_SHRINKAGE = 0.5  # In mean variances. It keeps codes out of directions in which rows hardly vary.
_ENTRIES_AT_ONCE = {"cpu": 2**23}


class Posterior(Objective):
    """Unlike the paper's objective it can shorten outsized rows, since its decoder is solved for."""

    shortens_outsized = True
    held_out_rows = 1024  # Steps are so fast that encoding every held-out row would take a fifth of a run.

    def initial_weights(self, sample: StreamRows) -> Weights:
        """Each code starts along one row. A little noise separates the codes of equal rows."""
        width, generator = self.config.width, torch.Generator().manual_seed(self.config.seed)
        drawn = torch.randperm(max(len(sample), width), generator=generator)[:width] % len(sample)
        noise = torch.randn(width, self.d_model, generator=generator) * (0.1 / self.d_model**0.5)
        encoder = pad(normalize(sample.cpu()[drawn], dim=1) + noise, (0, 1))
        gain, shift = torch.full((width,), self.config.spread), torch.zeros(width)
        return Weights(encoder, gain, shift, torch.zeros(0, self.d_model), torch.zeros(self.d_model))

    def rates(self) -> dict[str, float]:
        return {"encoder": 1.0}

    @torch.no_grad()
    def gradients(self, weights: Weights, batch: Batch, out: Weights, half: bool) -> Float[Tensor, "2"]:
        """The error is not computed, since the decoder is always the best one."""
        assert batch.moments is not None
        encoder, (mean, covariance) = weights.encoder[:, :-1].contiguous(), batch.moments
        spread = product(encoder, covariance, half).add_(encoder, alpha=_SHRINKAGE)
        scale = torch.linalg.vecdot(spread, encoder)[:, None].rsqrt()
        atoms = encoder.mul_(scale * _SHARPNESS)
        # All rows get one length, so that a few long rows can't take every code.
        rows = normalize(batch.rows[: batch.n_penalised] - mean, dim=1) * len(mean) ** 0.5
        pull, total = torch.zeros_like(atoms), mean.new_zeros(())
        for part in rows.split(max(256, _ENTRIES_AT_ONCE.get(self.device, 2**28) // self.config.width)):
            logits = product(atoms, part.T, half)
            top = logits.amax(dim=0)
            # Far below the top, exp gives denormal numbers, which a CPU multiplies a hundred times slower.
            chances = logits.sub_(top).clamp_(min=-30).exp_()
            sums = chances.sum(dim=0)
            total += (top + sums.log()).sum()
            pull += product(chances, part / sums[:, None], half)
        along = torch.linalg.vecdot(pull, atoms)[:, None] * (scale / _SHARPNESS)
        n_rows = self.config.n_penalised
        torch.mul(pull.addcmul_(spread, along, value=-1), scale / -n_rows, out=out.encoder[:, :-1])
        return torch.stack([torch.zeros_like(total), total / (-_SHARPNESS * n_rows)])

    def penalty(self, z: CodeValues) -> Tensor:
        return (_SHARPNESS * (z / self.config.spread)).logsumexp(dim=1) / -_SHARPNESS

    def decoder(self, weights: Weights, encoder: Tensor, moments: Moments | None) -> tuple[Tensor, Tensor]:
        """The shortest decoder of least error."""
        assert moments is not None
        (mean, covariance), encoder = moments, encoder * weights.gain[:, None]
        root = torch.linalg.cholesky(covariance.double() + 1e-2 * torch.eye(len(mean), device=mean.device))
        parts = encoder.split(4096)
        gram = root.T @ sum(part.double().T @ part.double() for part in parts) @ root
        mapping = root @ torch.linalg.pinv(gram, rtol=1e-11, hermitian=True) @ root.T
        return torch.cat([(part.double() @ mapping).to(encoder) for part in parts]), mean
