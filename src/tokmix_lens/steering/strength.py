"""What hooks cost on neutral text, and the strength that meets a budget."""

import math
from collections.abc import Callable, Sequence
from importlib.resources import files
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tokmix_lens.hooks.attach import hooked, host_of
from tokmix_lens.hooks.batches import apply_head, batches, head_inputs
from tokmix_lens.hooks.hook import Hook
from tokmix_lens.hooks.prompts import Texts, as_list, encode
from tokmix_lens.hooks.run import generate
from tokmix_lens.hooks.slots import attached_hooks_aside
from tokmix_lens.steering.direction import Direction

Steerable = Direction | Sequence[Direction]
_LOGITS_AT_ONCE = 2**24
_MOST_KEPT = 2**27
_LARGEST_ALPHA = 1024.0
_TOLERANCE = 0.01


class Meter:
    """The mean KL from the model's next-token predictions to the hooked model's, past the first position."""

    def __init__(self, model: Any, texts: Texts = None) -> None:
        self._model, self._host = model, host_of(model)
        if texts is None:
            texts = files("tokmix_lens.data").joinpath("neutral.txt").read_text(encoding="utf-8").splitlines()
        self._rows = encode(self._host, texts, chat=False, bos=True, max_length=None).rows
        self._clean = self._head_inputs([])
        if not len(self._clean):
            raise ValueError(
                "The neutral texts have one token each, and KL leaves out the first. Use longer ones."
            )
        self._size = max(1, _LOGITS_AT_ONCE // self._host.n_vocab)
        fits = len(self._clean) * self._host.n_vocab <= _MOST_KEPT
        self._kept = [self._log_probs(part) for part in self._clean.split(self._size)] if fits else None
        self._known: dict[tuple[Any, ...], float] = {}

    def kl(self, hooks: Hook | Sequence[Hook] = (), prefix: str | None = None) -> float:
        """In nats. `prefix` is a text that goes before each neutral one."""
        before = self._host.tokenizer(prefix, add_special_tokens=False)["input_ids"] if prefix else []
        with hooked(self._model, hooks):
            moved, total = self._head_inputs(before), 0.0
        for i, (clean, part) in enumerate(
            zip(self._clean.split(self._size), moved.split(self._size), strict=True)
        ):
            wanted = self._kept[i] if self._kept else self._log_probs(clean)
            total += self._log_probs(part).neg_().add_(wanted).mul_(wanted.exp()).sum().item()
        return total / len(moved)

    def steered(self, directions: Steerable, alpha: float) -> float:
        """The KL of steering, remembered for as long as this meter is."""
        key = (*(each for each in as_directions(directions)), alpha)
        if key not in self._known:
            self._known[key] = self.kl(steering_hooks(directions, alpha))
        return self._known[key]

    def calibrate(self, directions: Steerable, kl: float, sign: int) -> float:
        """The `alpha` of this sign whose KL is within 1% of `kl`."""
        if not (isinstance(kl, Real) and 1e-4 <= kl < math.inf) or sign not in (1, -1):
            raise ValueError(
                f"Wanted a kl of at least 0.0001 and a sign of 1 or -1, but got {kl!r} and {sign!r}."
            )
        start = 4 * math.sqrt(kl / 0.15) / len(as_directions(directions))
        return sign * _solve(lambda size: self.steered(directions, sign * size), float(kl), start)

    @torch.no_grad()
    def _head_inputs(self, before: list[int]) -> Float[Tensor, "n d_head"]:
        rows, found = [row[:1] + before + row[1:] for row in self._rows], {}
        with self._host.evaluating():
            for tokens, prompt in batches(self._host, rows, "right", None):
                assert prompt.rows is not None
                for row, stream in zip(
                    prompt.rows.tolist(), head_inputs(self._host, tokens, prompt), strict=True
                ):
                    found[row] = stream[1 + len(before) : len(rows[row])]
        return torch.cat([found[row] for row in range(len(rows))])

    @torch.no_grad()
    def _log_probs(self, rows: Float[Tensor, "n d_head"]) -> Float[Tensor, "n vocab"]:
        with self._host.evaluating():
            return apply_head(self._host, rows).log_softmax(dim=1)


@attached_hooks_aside()
def kl(model: Any, hooks: Hook | Sequence[Hook], texts: Texts = None) -> float:
    """How far hooks move next-token predictions: the mean KL, in nats, from the model as it is now.

    It is taken after every token but the first, of `texts` or of sixteen neutral sentences of our own.
    """
    return Meter(model, texts).kl(hooks)


@attached_hooks_aside()
def calibrate(
    model: Any, direction: Steerable, kl: float = 0.2, *, sign: int = 1, texts: Texts = None
) -> float:
    """The `alpha` at which steering costs `kl` nats, to 1%, as `tokmix_lens.kl` measures it.

    `sign=-1` gives the negative one, whose size can differ. A list of directions, one for each site, gets one
    `alpha` for all.

    Example:
        `model.add_hook(joy.steer(calibrate(model, joy, kl=0.2)))`
    """
    return Meter(model, texts).calibrate(direction, kl, sign)


@attached_hooks_aside()
def sweep_strengths(
    model: Any,
    direction: Steerable,
    prompts: Texts,
    alphas: Sequence[float],
    *,
    units: str = "norm",
    **options: Any,
) -> pd.DataFrame:
    """Continue each prompt at each strength: a row for each `prompt` and `alpha`, with its `continuation`.

    It gives what a `generate` call for each strength would, but runs them in the same batches. The options go
    to `generate`.
    """
    starts, strengths = as_list(prompts), list(dict.fromkeys(np.atleast_1d(alphas).tolist()))
    if not strengths:
        raise ValueError("alphas is empty. Give at least one strength, such as alphas=[0, 4].")
    each = torch.tensor(strengths, dtype=torch.float64).repeat_interleave(len(starts))
    hooks = [*options.pop("hooks", ()), *steering_hooks(direction, each, units)]
    endings = generate(model, starts, hooks=hooks, copies=len(strengths), **options)
    rows = [
        (p, alpha, endings[j * len(starts) + i])
        for i, p in enumerate(starts)
        for j, alpha in enumerate(strengths)
    ]
    return pd.DataFrame(rows, columns=["prompt", "alpha", "continuation"])


def as_directions(given: Steerable) -> list[Direction]:
    """One direction or several, as a list."""
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if not listed or not all(isinstance(each, Direction) for each in listed):
        raise TypeError(
            f"Wanted a Direction or a list of them, but got {given!r:.80}. For a probe, use "
            ".direction(label)."
        )
    return listed  # type: ignore[return-value]


def steering_hooks(directions: Steerable, alpha: float | Tensor, units: str = "norm") -> list[Hook]:
    """A hook for each direction, at its own site."""
    return [direction.steer(alpha, units=units) for direction in as_directions(directions)]


def _solve(cost: Callable[[float], float], budget: float, size: float) -> float:
    """KL is near a power of the strength, so take secant steps between logarithms, within what is known."""
    below, above, last, slope = 0.0, math.inf, None, 2.0
    for _ in range(40):
        size = min(size, _LARGEST_ALPHA)
        found = cost(size)
        if abs(found / budget - 1) <= _TOLERANCE:
            return size
        if found < budget and size == _LARGEST_ALPHA:
            break
        below, above = (size, above) if found < budget else (below, size)
        point = math.log(size), math.log(np.nan_to_num(max(found, 1e-9) if found == found else 1e9) / budget)
        if last is not None and point[0] != last[0]:
            slope = float(np.clip((point[1] - last[1]) / (point[0] - last[0]), 0.3, 6))
        last, size = point, size * math.exp(np.clip(-point[1] / slope, -2, 2))
        if not below < size < above:
            size = math.sqrt(below * above)
    raise ValueError(
        f"No strength gives a KL within 1% of {budget:g}: alpha={size:.4g} gives {found:.4g}. Choose another "
        "budget or, in half precision, a wider dtype."
    )
