"""Save a run so that it can go on exactly, and check that what goes on is the same run."""

from dataclasses import asdict
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tokmix_lens.activations.training_data import TrainingData
from tokmix_lens.conca.conca_dictionary import ConCA
from tokmix_lens.conca.training_state import Run
from tokmix_lens.core.messages import argument

_MAY_CHANGE = ("steps", "step", "mixed_precision")


def mark_of(training: TrainingData) -> Float[Tensor, "3 d_model"]:
    """A few rows that tell this data from other data, yet allow for a live model's rounding."""
    sample, held_out = training.sample.cpu(), training.held_out.cpu()
    weights = torch.arange(len(sample)).square().remainder(7).float()
    return torch.stack([sample[0], held_out[-1], (weights - weights.mean()) @ sample / len(sample) ** 0.5])


def same_data(training: TrainingData, mark: Tensor) -> bool:
    """Whether a mark is this data's."""
    mine, half = mark_of(training), training.origin is not None and training.origin.dtype.endswith("16")
    spread = (training.sample[:64] - training.sample[:64].mean(dim=0)).norm(dim=1).mean().item()
    return mine.shape == mark.shape and bool((mine - mark.cpu()).norm() <= (0.2 if half else 0.01) * spread)


def snapshot(run: Run) -> ConCA:
    """The run as a dictionary that works, and that `resume` can go on from."""
    conca = run.measured_dictionary()
    conca.trained_on = run.training.read_record.hashes()
    conca.resumable = run.state() | {
        "data": mark_of(run.training),
        "trail": run.training.read_record.stacked(),
    }
    return conca


def resume(run: Run, earlier: ConCA, where: str, remedy: str) -> None:
    """Put `run` in the state that `earlier` was in, or refuse with what differs."""
    was, now = asdict(earlier.config), asdict(run.config)
    if changed := [name for name in now if name not in _MAY_CHANGE and was[name] != now[name]]:
        settings = "; ".join(_change(name, was[name], now[name]) for name in changed)
        raise ValueError(f"{where} was trained with {settings}. {remedy}")
    if earlier.resumable is None:
        raise ValueError(
            f"{where} is finished, and has no optimiser state. If it was trained with to=, pass that folder "
            "as to= to go on; otherwise start a new run."
        )
    other_data = f"{where} was trained on other data. {remedy}"
    was, now = (origin.data if origin else {} for origin in (earlier.origin, run.training.origin))
    if was.get("sha256") != now.get("sha256") or not same_data(run.training, earlier.resumable["data"]):
        raise ValueError(other_data)
    if "max_tokens" in was and was["max_tokens"] != now.get("max_tokens"):
        setting = _change("max_tokens", was["max_tokens"], now.get("max_tokens"))
        raise ValueError(f"{where} was trained with {setting}. {remedy}")
    if "trail" in earlier.resumable:
        run.training.read_record.expect(earlier.resumable["trail"], other_data)
    if earlier.step > run.config.steps:
        wanted = argument("steps", run.config.steps)
        raise ValueError(f"{where} has had {earlier.step} steps, which is more than {wanted}. {remedy}")
    run.restore(earlier.resumable, earlier.step)


def _change(name: str, was: Any, now: Any) -> str:
    setting = f"{name}=None" if was is None else argument(name, was)
    return f"{setting}, not {now!r}"
