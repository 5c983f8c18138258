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

from tokmix_lens.conca.config import ConCAConfig
from tokmix_lens.conca.objective import Batch, Weights
from tokmix_lens.core.kernels import product

_SHARPNESS = 3.0  # The posterior's logits, in standard deviations of a code.
_SHRINKAGE = 0.5  # In mean variances. It keeps codes out of directions in which rows hardly vary.
_ENTRIES_AT_ONCE = {"cpu": 2**23}


def start_from(rows: Float[Tensor, "n d_model"], config: ConCAConfig) -> Weights:
    """Each code starts along one standardised row. A little noise parts the codes of equal rows."""
    generator, d_model = torch.Generator().manual_seed(config.seed), rows.shape[1]
    drawn = torch.randperm(max(len(rows), config.width), generator=generator)[: config.width] % len(rows)
    noise = torch.randn(config.width, d_model, generator=generator) * (0.1 / d_model**0.5)
    encoder = pad(normalize(rows.cpu()[drawn], dim=1) + noise, (0, 1))
    return Weights(
        encoder,
        torch.full((config.width,), config.spread),
        torch.zeros(config.width),
        torch.zeros(0, d_model),
        torch.zeros(d_model),
    )


def penalty(standard: Float[Tensor, "n n_codes"]) -> Float[Tensor, "n"]:
    """Of codes in standard deviations."""
    return (_SHARPNESS * standard).logsumexp(dim=1) / -_SHARPNESS


@torch.no_grad()
def posterior_step(
    weights: Weights, batch: Batch, config: ConCAConfig, out: Weights, half: bool = False
) -> Float[Tensor, "2"]:
    """As `plain_step`. The error is not computed, since the decoder is always the best one."""
    assert batch.moments is not None
    encoder, (mean, covariance) = weights.encoder[:, :-1].contiguous(), batch.moments
    spread = product(encoder, covariance, half).add_(encoder, alpha=_SHRINKAGE)
    scale = torch.linalg.vecdot(spread, encoder)[:, None].rsqrt()
    atoms = encoder.mul_(scale * _SHARPNESS)
    # At one length, so that a few long rows can't take every code.
    rows = normalize(batch.rows[: batch.n_penalised] - mean, dim=1) * len(mean) ** 0.5
    pull, total = torch.zeros_like(atoms), mean.new_zeros(())
    for part in rows.split(max(256, _ENTRIES_AT_ONCE.get(mean.device.type, 2**28) // config.width)):
        logits = product(atoms, part.T, half)
        top = logits.amax(dim=0)
        # Far below the top, exp would give denormal numbers, which a CPU multiplies a hundred times slower.
        chances = logits.sub_(top).clamp_(min=-30).exp_()
        sums = chances.sum(dim=0)
        total += (top + sums.log()).sum()
        pull += product(chances, part / sums[:, None], half)
    along = torch.linalg.vecdot(pull, atoms)[:, None] * (scale / _SHARPNESS)
    torch.mul(pull.addcmul_(spread, along, value=-1), scale / -config.n_penalised, out=out.encoder[:, :-1])
    return torch.stack([torch.zeros_like(total), total / (-_SHARPNESS * config.n_penalised)])


def best_decoder(
    encoder: Float[Tensor, "n_codes d_model"], covariance: Float[Tensor, "d_model d_model"]
) -> Float[Tensor, "n_codes d_model"]:
    """The shortest decoder of least error, for codes `rows @ encoder.T` of centred rows."""
    root = torch.linalg.cholesky(
        covariance.double() + 1e-2 * torch.eye(len(covariance), device=encoder.device)
    )
    parts = encoder.split(4096)
    gram = root.T @ sum(part.double().T @ part.double() for part in parts) @ root
    mapping = root @ torch.linalg.pinv(gram, rtol=1e-11, hermitian=True) @ root.T
    return torch.cat([(part.double() @ mapping).to(encoder) for part in parts])
