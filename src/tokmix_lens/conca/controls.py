"""Dictionaries that have learnt no concepts. A trained one has shown something only where it beats them."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import normalize

from tokmix_lens.activations.outsized_rows import without_outsized
from tokmix_lens.activations.rows import StreamRows
from tokmix_lens.activations.training_data import Standardiser, TrainingData, as_training_data
from tokmix_lens.conca.conca_dictionary import ConCA
from tokmix_lens.conca.config import ConCAConfig
from tokmix_lens.conca.training_state import Run
from tokmix_lens.dictionaries.autoencoder import CodeValues
from tokmix_lens.dictionaries.clamping import Readout
from tokmix_lens.dictionaries.dense_dictionary import DenseDictionary
from tokmix_lens.dictionaries.dictionary import Dictionary

NAMES = ("neurons", "pca", "untrained", "untrained-covariance", "untrained-data")
_CPU = torch.device("cpu")


class Basis(DenseDictionary):
    """Coordinates along orthonormal axes, centred and scaled by one number to a mean square of 1."""

    def __init__(self, axes: Float[Tensor, "n_codes d_model"], training: TrainingData) -> None:
        super().__init__(training.origin)
        standardiser = Standardiser(training, _CPU)
        readers = axes if training.origin is None else training.origin.as_seen(axes)
        self.encoder = Parameter(readers / standardiser.scale, requires_grad=False)
        self.decoder = Parameter(axes * standardiser.scale, requires_grad=False)
        self.centre = Parameter(standardiser.centre, requires_grad=False)
        self.measure_levels(training.sample)
        self.eval()

    def encode_rows(self, rows: StreamRows, codes: list[int] | None = None) -> CodeValues:
        return (rows - self.centre) @ (self.encoder if codes is None else self.encoder[codes]).T

    def decode_rows(self, z: CodeValues) -> StreamRows:
        return z @ self.decoder + self.centre

    def readout(self, codes: list[int]) -> Readout:
        zeros = self.centre.new_zeros(len(codes))
        return Readout(self.centre, self.encoder[codes], zeros, zeros)


def controls(data: Any, width: int = 4096, *, seed: int = 0) -> dict[str, Dictionary]:
    """The five controls, from the mean and covariance of up to 16,384 of these rows, less the outsized ones.

    Args:
        data: As in `train_conca`.
        width: The width of the untrained dictionaries. Scores that pick the best code grow with it.
        seed: Fixes their draws.

    Returns:
        `"neurons"`, the stream's own coordinates; `"pca"`; `"untrained"`, a LayerNorm ConCA at its first
        step; `"untrained-covariance"`, whose encoder is drawn from the data's covariance; and
        `"untrained-data"`, the default ConCA at its first step, whose encoder is some of the rows.
    """
    training = as_training_data(data)
    rows = Standardiser(training, _CPU)(without_outsized(training.sample, training.origin)).double()
    covariance, flat = (
        rows.T @ rows / len(rows),
        training.origin.flat_direction() if training.origin else None,
    )
    # Along a LayerNorm's flat direction there is only rounding, which must not become a code.
    variances, axes = torch.linalg.eigh(covariance if flat is None else covariance - flat.outer(flat))
    largest = axes.gather(0, axes.abs().argmax(dim=0, keepdim=True))
    axes = (axes * largest.sign()).float()  # So that each axis has the same sign on every machine.
    root = axes * variances.clamp(min=0).sqrt().float() @ axes.T
    default = ConCAConfig(width=width, seed=seed, average=False)
    return {
        "neurons": Basis(torch.eye(len(axes)), training),
        "pca": Basis(axes.T[flat is not None :].flip(0), training),
        "untrained": _untrained(training, width, seed, None),
        "untrained-covariance": _untrained(training, width, seed, root),
        "untrained-data": Run(default, training, _CPU).measured_dictionary(),
    }


def _untrained(
    training: TrainingData, width: int, seed: int, root: Float[Tensor, "d_model d_model"] | None
) -> ConCA:
    run = Run(ConCAConfig(objective="surrogate", width=width, seed=seed, average=False), training, _CPU)
    if root is not None:
        encoder = normalize(run.weights.encoder[:, :-1] @ root, dim=1)
        # Codes get the spread that the plain draw's have, and the decoder is the encoder's pseudo-inverse.
        encoder /= (encoder @ root).square().sum(dim=1).mean().sqrt()
        run.weights.encoder[:, :-1] = encoder
        gram = (encoder.T @ encoder).double()
        run.weights.decoder.copy_(encoder @ torch.linalg.pinv(gram, rtol=1e-3, hermitian=True).float())
    return run.measured_dictionary()
