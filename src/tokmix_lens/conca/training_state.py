"""The state of a training run: its weights, its optimiser, and the way back to raw units."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.optim.adam import adam

from tokmix_lens.activations.outsized import without_outsized
from tokmix_lens.activations.training_data import Feed, Rows, Standardiser
from tokmix_lens.conca.config import EPSILON, ConCAConfig
from tokmix_lens.conca.module import ConCA
from tokmix_lens.conca.objective import Weights, initial_weights, share_of
from tokmix_lens.conca.posterior_objective import best_decoder, posterior_step, start_from
from tokmix_lens.conca.surrogate_collapsed_step import collapsed_step
from tokmix_lens.conca.surrogate_plain_step import plain_step
from tokmix_lens.core.checks import check_memory
from tokmix_lens.core.kernels import multiplies_bfloat16, product
from tokmix_lens.core.torchrun import ALONE, Ranks

_ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


def choose_step(
    config: ConCAConfig, d_model: int, device: str, n_ranks: int = 1
) -> Callable[..., Float[Tensor, "2"]]:
    """The step that `config` names, or the one that should be faster. It is not timed, so runs repeat."""
    if config.objective == "posterior":
        return posterior_step
    if config.step != "auto" or config.norm == "dropout":
        return collapsed_step if config.step == "collapsed" else plain_step
    # In multiply-adds, as measured: the elementwise work on one entry, and the launches for one group.
    sweep, launch = (400, 2e7) if device == "cpu" else (12000, 3e11)
    rows, penalised = config.batch_size / n_ranks, config.n_penalised / n_ranks
    width, groups = config.width, max(1, config.n_groups)
    plain = width * (
        rows * (5 * d_model + sweep) + sweep * d_model + 3 * d_model**2 * (config.norm == "batch")
    )
    collapsed = width * (d_model * (5 * d_model + 2.5 * sweep) + penalised * (2 * d_model + sweep / 3))
    collapsed += groups * (rows * d_model * (4 * d_model + sweep / 2) + launch) - launch
    return collapsed_step if collapsed < plain else plain_step


class Run:
    """Trains in standardised units, and gives out dictionaries in raw ones."""

    def __init__(self, config: ConCAConfig, feed: Feed, device: torch.device, ranks: Ranks = ALONE) -> None:
        self.config, self.origin, self.ranks, self.step = config, feed.origin, ranks, 0
        ours, self.device, self._sample = config.objective == "posterior", device, feed.sample
        # The paper's objective must see outsized rows whole to learn to rebuild them. Ours is exact anyway.
        self.units = Standardiser(feed, device, config.standardise, config.clip, shorten=ours)
        d_model = feed.sample.shape[1]
        self.step_function = choose_step(config, d_model, device.type, ranks.size)
        # Weights, gradients, Adam's two moments, the average and the result; and the plain step's codes.
        codes = 4 * config.batch_size // ranks.size * (self.step_function is plain_step)
        check_memory(
            4 * config.width * (12 * d_model + codes),
            f"Training {config.width:,} codes",
            "Lower width or batch_size.",
            device,
        )
        self._moments = self._batch_moments()
        first = start_from(self.units(feed.sample), config) if ours else initial_weights(config, d_model)
        self.weights = Weights(*(weight.to(device) for weight in first))
        self.gradients, self._first, self._second = (
            Weights(*map(torch.zeros_like, self.weights)) for _ in range(3)
        )
        self._half = config.mixed_precision and multiplies_bfloat16(device)
        self._average = Weights(*map(Tensor.clone, self.weights)) if config.average else None
        self._rates = {"encoder": 1.0} | (
            {} if ours else {"decoder": config.decoder_length(d_model), "offset": 1.0}
        )
        if config.affine and config.norm != "dropout":
            self._rates |= {"gain": 1.0, "shift": 1.0}

    def measure(self, rows: Rows) -> tuple[float, float, float]:
        """Find a whole batch's gradients. Returns its error, its penalty, and a sum that shows overflow."""
        batch = share_of(self.units(rows), self.config, self.ranks, self.step)
        terms = self.step_function(self.weights, batch, self.config, self.gradients, self._half)
        self.ranks.add(terms, *self.gradients)
        error, penalty, total = torch.cat([terms, self.gradients.encoder.sum()[None]]).tolist()
        return error, penalty, total

    def update(self) -> None:
        """Take a step along the gradients."""
        self.step += 1
        for name, factor in self._rates.items():
            weight, gradient, first, second = (
                [getattr(group, name)] for group in (self.weights, self.gradients, self._first, self._second)
            )
            count, rate = [weight[0].new_full((), self.step - 1)], factor * self.config.rate(self.step)
            adam(weight, gradient, first, second, [], count, lr=rate, fused=True, **_ADAM)
        if self.config.unit_decoder:
            self.weights.decoder.div_(self.weights.decoder.norm(dim=1, keepdim=True))
        for average, latest in zip(self._average or (), self.weights, strict=False):
            average.lerp_(latest, min(1, 20 / self.step))

    def dictionary(self) -> ConCA:
        """The weights as they are now, for raw rows. It has no levels yet."""
        encoder, gain, shift, decoder, offset = self._average or self.weights
        weight, bias = encoder[:, :-1], encoder[:, -1].clone()
        if self._moments is not None:
            mean, covariance = self._moments
            variance = torch.linalg.vecdot(product(weight, covariance), weight)
            weight = weight * (variance[:, None] + EPSILON).rsqrt()
            bias = -weight @ mean
            if self.config.objective == "posterior":
                decoder, offset = best_decoder(weight * gain[:, None], covariance), mean
        weight, decoder, offset = (
            weight / self.units.scale,
            decoder * self.units.scale,
            offset * self.units.scale + self.units.centre,
        )
        normal = self.origin.flat_direction() if self.origin else None
        if self.origin is not None and normal is not None:
            # Rows are read and written without their flat direction, where weight processing would differ.
            normal = normal.to(weight)
            level = normal @ torch.tensor(self.origin.bias).to(weight) if self.origin.site == "final" else 0
            decoder.addr_(decoder @ normal, normal, alpha=-1)
            offset += (level - offset @ normal) * normal
            if self.origin.ignores_mean:
                weight.addr_(weight @ normal, normal, alpha=-1)
        tensors = {
            "centre": self.units.centre.clone(),
            "encoder": weight,
            "bias": bias,
            "gain": gain.clone(),
            "shift": shift.clone(),
            "decoder": decoder,
            "offset": offset,
        }
        return ConCA(self.config, tensors, self.origin, step=self.step)

    def state(self) -> dict[str, Tensor]:
        """The tensors that `restore` needs. They are the run's own, not copies."""
        groups = {"weights": self.weights, "first": self._first, "second": self._second}
        groups |= {"average": self._average} if self._average else {}
        named = {f"{kind}.{name}": t for kind, group in groups.items() for name, t in group._asdict().items()}
        return named | {"centre": self.units.centre, "scale": self.units.scale}

    def restore(self, state: dict[str, Tensor], step: int) -> None:
        """Go on from a checkpoint."""
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        self.step, self._moments = step, self._batch_moments()

    def _batch_moments(self) -> tuple[Float[Tensor, "d_model"], Float[Tensor, "d_model d_model"]] | None:
        """The mean and covariance that take a batch's place in the finished dictionary's BatchNorm."""
        if not self.config.normalises_by_batch:
            return None
        ours = self.config.objective == "posterior"
        rows = self.units(without_outsized(self._sample, self.origin) if ours else self._sample)
        return rows.mean(dim=0), rows.T.cov(correction=0).reshape(rows.shape[1], rows.shape[1])
