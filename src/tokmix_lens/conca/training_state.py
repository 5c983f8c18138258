"""The state of a training run: its weights, its optimiser, and the way back to raw rows."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from tokmix_lens.activations.outsized_rows import without_outsized
from tokmix_lens.activations.rows import StreamRows
from tokmix_lens.activations.training_data import Standardiser, TrainingData
from tokmix_lens.conca.conca_dictionary import ConCA
from tokmix_lens.conca.config import EPSILON, ConCAConfig
from tokmix_lens.conca.objective import Moments, Objective, Weights, share_of
from tokmix_lens.conca.posterior_objective import Posterior
from tokmix_lens.conca.surrogate_objective import Surrogate
from tokmix_lens.core.checks import check_memory
from tokmix_lens.core.kernels import multiplies_bfloat16, product
from tokmix_lens.core.torchrun import ALONE, Ranks

OBJECTIVES: dict[str, type[Objective]] = {"posterior": Posterior, "surrogate": Surrogate}
_ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


class Run:
    """Trains on standardised rows, and gives out dictionaries for raw ones."""

    def __init__(
        self, config: ConCAConfig, training: TrainingData, device: torch.device, ranks: Ranks = ALONE
    ) -> None:
        self.config, self.training, self.device, self.ranks = config, training, device, ranks
        self.step, d_model = 0, training.sample.shape[1]
        self.objective = objective = OBJECTIVES[config.objective](config, d_model, device.type, ranks.size)
        shorten = objective.shortens_outsized
        self.standardiser = Standardiser(training, device, config.standardise, config.clip, shorten)
        # Weights, gradients, Adam's two moments, the average and the result; and the step's codes.
        codes = 4 * config.batch_size // ranks.size if objective.holds_all_codes() else 0
        needed = 4 * config.width * (12 * d_model + codes)
        check_memory(needed, f"Training {config.width:,} codes", "Lower width or batch_size.", device)
        self._moments = self._batch_moments()
        first = objective.initial_weights(self.standardiser(training.sample))
        self.weights = Weights(*(weight.to(device) for weight in first))
        self.gradients, self._first, self._second = (
            Weights(*map(torch.zeros_like, self.weights)) for _ in range(3)
        )
        self._half = config.mixed_precision and multiplies_bfloat16(device)
        self._average = Weights(*map(Tensor.clone, self.weights)) if config.average else None

    def measure(self, rows: StreamRows) -> tuple[float, float, float]:
        """Find a whole batch's gradients. Returns its error, its penalty, and a sum that shows overflow."""
        batch = share_of(self.standardiser(rows), self.config, self.ranks, self.step)
        terms = self.objective.gradients(self.weights, batch, self.gradients, self._half)
        self.ranks.add(terms, *self.gradients)
        error, penalty, total = torch.cat([terms, self.gradients.encoder.sum()[None]]).tolist()
        return error, penalty, total

    def update(self) -> None:
        """Take a step along the gradients."""
        self.step += 1
        for name, factor in self.objective.rates().items():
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
        weights, origin = self._average or self.weights, self.training.origin
        encoder, bias = weights.encoder[:, :-1], weights.encoder[:, -1].clone()
        if self._moments is not None:
            mean, covariance = self._moments
            variance = torch.linalg.vecdot(product(encoder, covariance), encoder)
            encoder = encoder * (variance[:, None] + EPSILON).rsqrt()
            bias = -encoder @ mean
        decoder, offset = self.objective.decoder(weights, encoder, self._moments)
        centre, scale = self.standardiser.centre, self.standardiser.scale
        encoder, decoder, offset = encoder / scale, decoder * scale, offset * scale + centre
        if origin is not None and (flat := origin.flat_direction()) is not None:
            # Rows are read and written without their flat direction, where weight processing would differ.
            flat = flat.to(encoder)
            decoder.addr_(decoder @ flat, flat, alpha=-1)
            offset += (origin.flat_level(flat) - offset @ flat) * flat
            if origin.ignores_mean:
                encoder.addr_(encoder @ flat, flat, alpha=-1)
        tensors = {"encoder": encoder, "bias": bias, "decoder": decoder, "offset": offset}
        copies = {"centre": centre.clone(), "gain": weights.gain.clone(), "shift": weights.shift.clone()}
        return ConCA(self.config, tensors | copies, origin, step=self.step)

    def measured_dictionary(self) -> ConCA:
        """The same, with the levels and vectors that its verbs need."""
        conca = self.dictionary()
        conca.measure_levels(self.training.sample)
        return conca

    def state(self) -> dict[str, Tensor]:
        """The tensors that `restore` needs. They are the run's own, not copies."""
        groups = {"weights": self.weights, "first": self._first, "second": self._second}
        groups |= {"average": self._average} if self._average else {}
        named = {f"{kind}.{name}": t for kind, group in groups.items() for name, t in group._asdict().items()}
        return named | {"centre": self.standardiser.centre, "scale": self.standardiser.scale}

    def restore(self, state: dict[str, Tensor], step: int) -> None:
        """Go on from a checkpoint."""
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        self.step, self._moments = step, self._batch_moments()

    def _batch_moments(self) -> Moments | None:
        """The mean and covariance that take a batch's place in the finished dictionary's BatchNorm."""
        if not self.config.normalises_by_batch:
            return None
        rows = self.training.sample
        if self.objective.shortens_outsized:
            rows = without_outsized(rows, self.training.origin)
        rows = self.standardiser(rows)
        return rows.mean(dim=0), rows.T.cov(correction=0).reshape(rows.shape[1], rows.shape[1])
