"""Where activations and directions come from, and whether two of them belong together."""

import math
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from tokmix_lens.core.model_names import shareable_name
from tokmix_lens.core.reading import UNKNOWN, Reading
from tokmix_lens.core.site import Site

# Fingerprints are numbers compared within a tolerance, since a hash would change with the dtype and
# with weight processing. Each pair is the largest relative distance in (full, half) precision.
_HEAD_TOLERANCE = (0.02, 0.05)
_STREAM_TOLERANCE = (0.02, 0.6)  # bfloat16 alone moves Pythia-70m's by 0.3.
# For sampled weights: in one block, and over all of them. Rounding to bfloat16 moves them by 0.0017, and
# processing them in bfloat16 rounds them several times more.
_WEIGHT_TOLERANCE = {"raw": (0.008, 0.0035), "processed": (0.016, 0.008)}


Vectors = Float[Tensor, "*batch d_model"]


class Conversion(NamedTuple):
    """The affine map from one origin's coordinates to another's. Get one from `Origin.conversion_from`."""

    scale: Float[Tensor, "d_model"]
    shift: Float[Tensor, "d_model"]

    def rows(self, rows: Vectors) -> Vectors:
        return rows * self.scale.to(rows) + self.shift.to(rows)

    def rows_back(self, rows: Vectors) -> Vectors:
        return (rows - self.shift.to(rows)) / self.scale.to(rows)

    def differences(self, vectors: Vectors) -> Vectors:
        """For directions, errors and other differences of rows, in which the shift cancels."""
        return vectors * self.scale.to(vectors)

    def differences_back(self, vectors: Vectors) -> Vectors:
        return vectors / self.scale.to(vectors)


@dataclass(frozen=True)
class Origin:
    """The model and site that something was made on."""

    model: str = field(compare=False)
    """The model's name. For messages only: the fingerprints decide."""
    n_layers: int
    d_model: int
    dtype: str
    processing: str
    """`"raw"`, or `"processed"` once TransformerLens has folded or centred the head."""
    norm: str | None
    """`"layer"` or `"rms"`; None for a model whose head does not sit right behind a norm."""
    head_fingerprint: tuple[float, ...] = field(repr=False)
    site: Site | None = None
    typical_norm: float | None = None
    """Median length of the stream at the site on a fixed neutral text. `alpha` counts sixteenths of it."""
    stream_fingerprint: tuple[float, ...] = field(default=(), repr=False)
    gain: tuple[float, ...] = field(default=(), repr=False)
    """With `bias`, the final norm's affine map. Kept at the site `"final"` only."""
    bias: tuple[float, ...] = field(default=(), repr=False)
    centred: bool = False
    """Whether weight processing has removed each row's mean at the site."""
    basis: str | None = None
    """For a token mixture, the basis of its atoms."""
    reading: Reading = UNKNOWN
    data: dict[str, Any] = field(default_factory=dict)
    weight_fingerprint: dict[str, list[float]] = field(default_factory=dict, repr=False, compare=False)
    """By `"block.part.shape"`, sums of sampled weights and last those weights' length. By `"block.part"`, the
    gain of the norm before them, one for each sum."""

    @property
    def tokenisation(self) -> dict[str, Any]:
        """What is known of `reading`."""
        return self.reading.to_json()

    @property
    def ignores_mean(self) -> bool:
        """Whether the model is blind to a row's mean here, which weight processing then removes."""
        return self.norm == "layer" and self.site != "final"

    def as_seen(self, rows: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        """Rows without their mean, where the model ignores it."""
        return rows - rows.mean(dim=-1, keepdim=True) if self.ignores_mean else rows

    def flat_direction(self) -> Float[Tensor, "d_model"] | None:
        """In a LayerNorm model, the unit vector along which rows carry nothing.

        Before the final norm it is the mean, which the model ignores. After it, rows don't vary along it,
        and only a raw head would react if they did.
        """
        if self.norm != "layer" or 0.0 in self.gain:
            return None
        normal = 1 / torch.tensor(self.gain) if self.site == "final" else torch.ones(self.d_model)
        return normal / normal.norm()

    def flat_level(self, flat: Float[Tensor, "d_model"]) -> Float[Tensor, ""] | int:
        """Where every row lies along `flat_direction`, as the model sees it."""
        return flat @ torch.tensor(self.bias).to(flat) if self.site == "final" else 0

    def check_model(self, other: "Origin", what: str, remedy: str) -> None:
        """Refuse `other` unless it is the same model, in any dtype, host and weight processing."""
        half = bool({self.dtype, other.dtype} - {"float32", "float64"})
        one_site = self.site == other.site and self.stream_fingerprint and other.stream_fingerprint
        if (self.n_layers, self.d_model) != (other.n_layers, other.d_model):
            cause = "{0.n_layers} blocks of width {0.d_model} against {1.n_layers} of width {1.d_model}"
            cause = cause.format(self, other)
        elif not _near(self.head_fingerprint, other.head_fingerprint, _HEAD_TOLERANCE[half]):
            cause = "their LM heads have different weights"
        elif one_site and not _near(
            self.stream_fingerprint, other.stream_fingerprint, _STREAM_TOLERANCE[half]
        ):
            cause = f"they compute different activations at site {self.site!r}"
        elif part := self._changed_weights(other):
            cause = f"their blocks have different weights in {part}, as after fine-tuning"
        else:
            return
        raise ValueError(
            f"{what} came from another model: {self.model}, not {other.model} ({cause}). {remedy}"
        )

    def _changed_weights(self, other: "Origin") -> str | None:
        """The part of the blocks that differs by more than rounding, if any does."""
        both_raw = self.processing == other.processing == "raw"
        one, overall = _WEIGHT_TOLERANCE["raw" if both_raw else "processed"]
        gaps = self.weight_gaps(other)
        return next((part for part, each in gaps.items() if max(each) > one or fmean(each) > overall), None)

    def weight_gaps(self, other: "Origin") -> dict[str, list[float]]:
        """For each part that both have sampled, the relative distance of its weights in each block."""
        raw = self.processing == other.processing == "raw"
        ours, theirs = (origin._weight_samples(folded=not raw) for origin in (self, other))
        gaps: dict[str, list[float]] = {}
        for key in sorted(ours.keys() & theirs.keys()):
            (*a, size_a), (*b, size_b) = ours[key], theirs[key]
            gaps.setdefault(key.split(".")[1], []).append(math.dist(a, b) / (max(size_a, size_b) or 1))
        return gaps

    def _weight_samples(self, folded: bool) -> dict[str, list[float]]:
        """The sums and their scale. Once `folded` with the gain and centred, processing can't move them."""
        samples = {key: sums for key, sums in self.weight_fingerprint.items() if key.count(".") == 2}
        for key in [key for key in samples if folded and "_in." in key]:
            *sums, size = samples.pop(key)
            if gains := self.weight_fingerprint.get(key.rpartition(".")[0]):
                scaled = [gain * value for gain, value in zip(gains, sums, strict=True)]
                size = max(math.hypot(*scaled), size * math.hypot(*gains) / math.sqrt(len(gains)))
                samples[key] = [*(value - fmean(scaled) for value in scaled), size]
        return samples

    def check_place(self, other: "Origin", what: str, remedy: str) -> None:
        """Refuse `other` unless it is the same site of the same model."""
        self.check_model(other, what, remedy)
        if self.site != other.site:
            raise ValueError(f"{what} came from site {self.site!r}, not site {other.site!r}. {remedy}")

    def before_gain(self, rows: Vectors) -> Vectors:
        """Rows without the final norm's gain and bias, which are the same from raw and processed weights."""
        if self.site != "final":
            return rows
        return (rows - rows.new_tensor(self.bias)) * self._inverse_gain(rows)

    def readers_after_gain(self, vectors: Vectors) -> Vectors:
        """Vectors that score rows here as the given ones score `before_gain(rows)`, up to a constant."""
        if self.site != "final":
            return vectors
        inverse = self._inverse_gain(vectors)
        vectors = vectors * inverse
        if self.norm == "layer":
            # A LayerNorm's output never varies along 1 / gain, and a folded head can't feel a push along it.
            blind = inverse / inverse.norm()
            vectors = vectors - torch.outer(vectors @ blind, blind)
        return vectors

    def has_counterpart(self, vector: Float[Tensor, "d_model"]) -> bool:
        """Whether a push along this vector at `"final"` can be made under the other weight processing too."""
        normalised = vector.detach().float().cpu() / torch.tensor(self.gain)
        return self.norm != "layer" or not normalised.mean().abs() > 1e-4 * normalised.std()

    def _inverse_gain(self, like: Tensor) -> Float[Tensor, "d_model"]:
        gain = like.new_tensor(self.gain)
        return torch.where(gain == 0, 0, 1 / gain)

    def conversion_from(self, other: "Origin") -> Conversion | None:
        """What turns `other`'s rows into ours, or None if they need no change.

        Only `"final"` differs: processing moves the final norm's gain and bias into the head.
        """
        if self.site != "final" or _near(self.gain + self.bias, other.gain + other.bias, 0.02):
            return None
        if 0.0 in self.gain + other.gain:
            raise ValueError(
                "The final norm has a gain of zero, so site 'final' can't be converted between raw and "
                f"processed weights. Use {self.processing} weights, or a block's output as the site."
            )
        scale = torch.tensor(self.gain) / torch.tensor(other.gain)
        return Conversion(scale, torch.tensor(self.bias) - scale * torch.tensor(other.bias))

    def to_json(self) -> dict[str, Any]:
        saved = asdict(self) | {"model": shareable_name(self.model), "tokenisation": self.tokenisation}
        del saved["reading"]
        return saved

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Origin":
        fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in saved.items()}
        if "tokenisation" in fields:
            fields["reading"] = Reading.from_json(fields.pop("tokenisation"))
        return cls(**fields)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(self.from_json(state)))  # An earlier release's pickle has the saved fields.


def sketch(rows: Float[Tensor, "n d_model"], columns: int) -> tuple[float, ...]:
    """Project rows on fixed patterns. Saved fingerprints depend on these, so they never change."""
    index = torch.arange(1, rows.shape[1] + 1, dtype=torch.float64)
    patterns = torch.cos(index[:, None] ** 2 * torch.arange(1, columns + 1) * math.sqrt(2))
    return tuple((rows.detach().cpu().double() @ patterns).flatten().tolist())


def _near(a: tuple[float, ...], b: tuple[float, ...], tolerance: float) -> bool:
    return len(a) == len(b) and math.dist(a, b) <= tolerance * max(math.hypot(*a), math.hypot(*b))
