"""The settings of a ConCA dictionary and of its training."""

import math
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any

from tokmix_lens.core import limits
from tokmix_lens.core.checks import check_choice, check_count, is_integer
from tokmix_lens.core.messages import argument

NORMS = ("layer", "batch", "group", "dropout")
SURROGATES = ("softplus", "elu", "selu", "exp")
EPSILON = 1e-5
"""Added to every variance."""
_UNSET: Any = None
# The settings that only the paper's objective has, with the values that it takes when they are not given.
_UNLESS_GIVEN = {
    "norm": "layer",
    "surrogate": "softplus",
    "alpha": 1e-4,
    "groups": 4,
    "dropout": 0.1,
    "affine": True,
    "bias_init": 3.0,
}
_OWN_SETTINGS = {
    "posterior": ("spread",),
    "surrogate": (*_UNLESS_GIVEN, "standardise", "tied", "unit_decoder", "step"),
}
_CHOICES = {"norm": NORMS, "surrogate": SURROGATES, "step": ("auto", "collapsed", "plain")}


@dataclass(frozen=True, kw_only=True)
class ConCAConfig:
    """Codes are `z = R(W h + b)`, decoded linearly, with a penalty that makes their posterior sparse.

    `objective` alone chooses the objective. The settings from `norm` to `unit_decoder`, and `step`, belong to
    the paper's, `|decode(z) - h|^2 + alpha * sum |g(z)|`, and changing one needs `objective="surrogate"`.
    """

    width: int = 4096
    """The number of codes."""
    objective: str = "posterior"
    """`"posterior"`, ours, or `"surrogate"`, the paper's."""
    spread: float = 0.25
    """For `"posterior"`, each code's standard deviation. It changes only the scale of the codes."""
    norm: str = _UNSET
    """`R`: `"layer"` unless given, or `"batch"`, `"group"` or `"dropout"`."""
    surrogate: str = _UNSET
    """`g`: `"softplus"` unless given, or `"elu"`, `"selu"`, or the true `"exp"`."""
    alpha: float = _UNSET
    """The weight of the penalty, 1e-4 unless given. `standardise` changes the units of the error."""
    groups: int = _UNSET
    """For `norm="group"`; 4 unless given."""
    dropout: float = _UNSET
    """For `norm="dropout"`; 0.1 unless given."""
    affine: bool = _UNSET
    """Give the norm a gain and a shift for each code, as it has unless this is False. Dropout has none."""
    standardise: bool = True
    """Train on rows that are centred, and scaled by one number to a mean square of 1."""
    tied: bool = True
    """Start the encoder as the decoder's transpose."""
    bias_init: float = _UNSET
    """For an affine LayerNorm or GroupNorm, the spread of the encoder's first bias, which the norm's first
    gain and shift undo; 3 unless given. From 0, the norm hides each row's length, and the error falls
    slowly."""
    unit_decoder: bool = False
    """Keep each code's decoder vector at length 1."""
    clip: float | None = None
    """Clamp the raw training rows to plus or minus this, as the paper does for `"exp"`."""
    steps: int = 2000
    batch_size: int = 4096
    """Rows in a step, over all ranks together."""
    lr: float = 2e-3
    """Adam's rate. The decoder's is scaled by its vectors' first length, so one rate suits every width."""
    warmup: int = 50
    """Steps over which the rate rises from zero."""
    decay: bool = True
    """Then lower it to a half after 300 steps, a third after 600, and so on. The schedule ignores `steps`, so
    that a run can be stopped or extended."""
    average: bool = True
    """Return the weights averaged over about the last twentieth of the steps, which removes Adam's noise."""
    penalty_rows: int | None = 1024
    """Estimate the penalty, without bias, from this many rows of each batch. None is exact."""
    step: str = "auto"
    """`"collapsed"`, `"plain"`, or `"auto"` for the faster. They give the same gradients."""
    mixed_precision: bool = True
    """On CUDA, run the large products at reduced precision. Weights and statistics stay in float32."""
    seed: int = 0

    def __post_init__(self) -> None:
        self._settle_objective()
        for field in fields(self):
            if field.name not in _UNLESS_GIVEN or getattr(self, field.name) is not _UNSET:
                self.__dict__[field.name] = _checked(field.name, field.type, getattr(self, field.name))
        limits.check_limit(self.width, limits.CODES, "width", "Use fewer codes.")
        if self.dropout and self.dropout >= 1:
            raise ValueError(
                f"dropout is the share of codes dropped, and must be below 1, but is {self.dropout}."
            )
        if self.n_groups and (self.width % self.n_groups or self.width < 2 * self.n_groups):
            raise ValueError(
                f"width={self.width} does not divide into {self.n_groups} equal groups of at least 2 codes. "
                "Change width or groups."
            )
        if self.normalises_by_batch and self.batch_size < 2:
            raise ValueError("BatchNorm needs a batch_size of at least 2, but it is 1.")
        if self.norm == "dropout" and self.step == "collapsed":
            raise ValueError("norm='dropout' has no collapsed step. Leave step='auto'.")

    def _settle_objective(self) -> None:
        check_choice("objective", self.objective, tuple(_OWN_SETTINGS))
        owners = _foreign_settings(self.objective)
        if given := [name for name in owners if getattr(self, name) != getattr(ConCAConfig, name)]:
            raise ValueError(
                f"{argument('objective', self.objective)} has no choice of {', '.join(given)}. Pass "
                f"{argument('objective', owners[given[0]])}, or leave that out."
            )
        for name in _OWN_SETTINGS[self.objective]:
            if getattr(self, name) is _UNSET:
                self.__dict__[name] = _UNLESS_GIVEN.get(name)
            if name in _CHOICES:
                check_choice(name, getattr(self, name), _CHOICES[name])

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "ConCAConfig":
        # Version 0.2 had only the paper's objective, and 0.3 wrote that one's settings for both.
        saved = {"objective": "surrogate"} | saved
        unused = _foreign_settings(saved["objective"])
        return cls(**{name: value for name, value in saved.items() if name not in unused})

    @classmethod
    def paper(cls, **changes: Any) -> "ConCAConfig":
        """The ConCA paper's setting, with the loss in raw units and the exact penalty."""
        setting = cls(
            objective="surrogate",
            width=32768,
            alpha=1e-4,
            standardise=False,
            bias_init=0.0,
            unit_decoder=True,
            steps=20000,
            batch_size=10000,
            lr=1e-4,
            warmup=200,
            decay=False,
            average=False,
            penalty_rows=None,
        )
        return replace(setting, **changes)

    @property
    def n_groups(self) -> int:
        # How many sets of codes are normalised within a row.
        return {"layer": 1, "group": self.groups}.get(self.norm, 0)

    @property
    def normalises_by_batch(self) -> bool:
        # An objective that has no choice of norm has BatchNorm.
        return self.norm in ("batch", _UNSET)

    @property
    def n_penalised(self) -> int:
        # The rows of a batch that the penalty is computed on.
        return min(self.penalty_rows or self.batch_size, self.batch_size)

    def describe(self) -> str:
        """The variant, in a few words."""
        if self.surrogate is _UNSET:
            return f"objective={self.objective!r}"
        return f"norm={self.norm!r}, surrogate={self.surrogate!r}, alpha={self.alpha:g}"

    def rate(self, step: int) -> float:
        """The learning rate at a step, counted from 1."""
        if step <= self.warmup:
            return self.lr * step / self.warmup
        return self.lr / (1 + (step - self.warmup) / 300) if self.decay else self.lr


def _foreign_settings(objective: str) -> dict[str, str]:
    """The settings that belong to other objectives, each with its owner."""
    return {name: other for other, names in _OWN_SETTINGS.items() if other != objective for name in names}


def _checked(name: str, kind: Any, value: Any) -> Any:
    """The value as a plain Python one, which JSON can hold."""
    if kind is str or (value is None and name in ("clip", "penalty_rows")):
        return value
    if kind is bool:
        if value not in (True, False):
            raise ValueError(f"{name} must be True or False, but is {value!r}.")
        return bool(value)
    may_be_zero = name in ("alpha", "dropout", "bias_init", "warmup", "seed")
    if kind in (int, int | None):
        return 0 if may_be_zero and is_integer(value) and value == 0 else check_count(name, value)
    finite = isinstance(value, Real) and math.isfinite(value)
    if not finite or value < 0 or (value == 0 and not may_be_zero):
        raise ValueError(
            f"{name} must be a finite number {'from' if may_be_zero else 'above'} 0, but is {value!r}."
        )
    return float(value)
