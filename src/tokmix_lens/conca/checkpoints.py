"""Save a run so that it can go on exactly, and check that what goes on is the same run."""

from dataclasses import asdict

import torch
from jaxtyping import Float
from torch import Tensor

from tokmix_lens.activations.training_data import Feed
from tokmix_lens.conca.module import ConCA
from tokmix_lens.conca.training_state import Run

_MAY_CHANGE = ("steps", "step", "mixed_precision")


def mark_of(feed: Feed) -> Float[Tensor, "3 d_model"]:
    """A few rows that tell this data from other data, yet allow for a live model's rounding."""
    sample, held_out = feed.sample.cpu(), feed.held_out.cpu()
    weights = torch.arange(len(sample)).square().remainder(7).float()
    return torch.stack([sample[0], held_out[-1], (weights - weights.mean()) @ sample / len(sample) ** 0.5])


def same_data(feed: Feed, mark: Tensor) -> bool:
    """Whether a mark is this feed's."""
    mine, half = mark_of(feed), feed.origin is not None and feed.origin.dtype.endswith("16")
    spread = (feed.sample[:64] - feed.sample[:64].mean(dim=0)).norm(dim=1).mean().item()
    return mine.shape == mark.shape and bool((mine - mark.cpu()).norm() <= (0.2 if half else 0.01) * spread)


def snapshot(run: Run, feed: Feed) -> ConCA:
    """The run as a dictionary that works, and that `resume` can go on from."""
    conca = run.dictionary()
    conca.measure_levels(feed.sample)
    conca.trained_on = feed.trail.hashes()
    conca.resumable = run.state() | {"data": mark_of(feed), "trail": feed.trail.stacked()}
    return conca


def resume(run: Run, feed: Feed, earlier: ConCA, where: str, remedy: str) -> None:
    """Put `run` in the state that `earlier` was in, or refuse with what differs."""
    was, now = asdict(earlier.config), asdict(run.config)
    if changed := [
        f"{n}={was[n]!r}, not {now[n]!r}" for n in now if n not in _MAY_CHANGE and was[n] != now[n]
    ]:
        raise ValueError(f"{where} was trained with {'; '.join(changed)}. {remedy}")
    if earlier.resumable is None:
        raise ValueError(
            f"{where} is finished, and has no optimiser state. If it was trained with to=, pass that folder "
            "as to= to go on; otherwise start a new run."
        )
    hashes = {origin and origin.data.get("sha256") for origin in (earlier.origin, feed.origin)}
    if len(hashes) > 1 or not same_data(feed, earlier.resumable["data"]):
        raise ValueError(f"{where} was trained on other data. {remedy}")
    limits = [origin.data if origin else {} for origin in (earlier.origin, feed.origin)]
    if "max_tokens" in limits[0] and (was_most := limits[0]["max_tokens"]) != limits[1].get("max_tokens"):
        raise ValueError(
            f"{where} was trained with max_tokens={was_most}, not {limits[1].get('max_tokens')}. {remedy}"
        )
    if "trail" in earlier.resumable:
        feed.trail.expect(earlier.resumable["trail"], f"{where} was trained on other data. {remedy}")
    if earlier.step > run.config.steps:
        raise ValueError(
            f"{where} has had {earlier.step} steps, which is more than steps={run.config.steps}. {remedy}"
        )
    run.restore(earlier.resumable, earlier.step)
