"""Train the ConCA paper's rivals on our activations, with SAE-Lens's own trainer."""

import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from typing import Any

import pandas as pd
import torch
from sae_lens.config import SAETrainerConfig
from sae_lens.registry import get_sae_training_class
from sae_lens.saes.sae import SAEConfig, SAEMetadata
from sae_lens.training.sae_trainer import SAETrainer

from tokmix_lens.activations.outsized_rows import without_outsized
from tokmix_lens.activations.training_data import Standardiser, as_training_data
from tokmix_lens.core.checks import check_choice, check_count, check_memory
from tokmix_lens.core.kernels import multiplies_bfloat16
from tokmix_lens.core.messages import listing
from tokmix_lens.core.progress import progress_bar
from tokmix_lens.core.site import Site
from tokmix_lens.core.table_kinds import of_kind
from tokmix_lens.core.torchrun import default_device
from tokmix_lens.saes.importing import for_inference
from tokmix_lens.saes.metadata import metadata_of
from tokmix_lens.saes.sae_dictionary import SAEDictionary

KINDS = ("topk", "batchtopk", "standard", "jumprelu", "p_anneal")


def train_sae(
    data: Any,
    kind: str = "topk",
    *,
    k: int | None = None,
    l1_coefficient: float | None = None,
    l0_coefficient: float | None = None,
    p_end: float | None = None,
    width: int = 4096,
    steps: int = 2000,
    batch_size: int = 4096,
    lr: float = 1e-3,
    warmup: int = 50,
    decay: bool = True,
    standardise: bool = True,
    seed: int = 0,
    site: Site | None = None,
    held_out: Any = None,
    callback: Callable[[dict[str, float]], Any] | None = None,
    eval_every: int = 100,
    device: str | torch.device | None = None,
    progress: bool = True,
    **sae_lens_settings: Any,
) -> SAEDictionary:
    """Train an SAE on the batches that `train_conca` would get with the same seed and batch size.

    The result takes raw activations, and has its held-out metrics in `.history`. Ctrl-C returns it as far as
    it got, with a warning.

    `kind` is `"topk"` or `"batchtopk"`, which take `k`; `"standard"`, which takes `l1_coefficient`;
    `"p_anneal"`, which also takes `p_end`; or `"jumprelu"`, which takes `l0_coefficient`. Any other field of
    SAE-Lens's training config for the kind may be passed too. `decay` lowers the rate to zero over the last
    fifth of the steps. Data without an origin needs `site`. The other arguments are those of `train_conca`
    and `ConCAConfig`.
    """
    check_choice("kind", kind, KINDS)
    check_count("width", width)
    check_count("steps", steps)
    check_count("batch_size", batch_size)
    check_count("eval_every", eval_every)
    sparsity = {"k": k, "l1_coefficient": l1_coefficient, "l0_coefficient": l0_coefficient, "p_end": p_end}
    options = {name: value for name, value in sparsity.items() if value is not None} | sae_lens_settings
    place = torch.device(default_device() if device is None else device)
    training = as_training_data(data, held_out, device=place)
    origin, standardiser = training.origin, Standardiser(training, place, standardise)
    d_model = training.sample.shape[1]
    needed = 4 * width * (10 * d_model + 5 * batch_size)
    check_memory(needed, f"Training {width:,} features", "Lower width or batch_size.", place)
    if origin is not None and site is not None:
        raise ValueError(f"These activations know their site, {origin.site!r}. Drop site=.")
    metadata = metadata_of(origin, origin.site if origin else site, bool(origin and origin.ignores_mean))
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(seed)
        sae = _untrained(kind, d_model, width, steps, options).to(place)
    sae.b_dec.data = standardiser(without_outsized(training.sample, origin)).mean(dim=0)
    settings = SAETrainerConfig(
        total_training_samples=steps * batch_size,
        train_batch_size_samples=batch_size,
        lr=lr,
        lr_end=lr,
        device=str(place),
        autocast=multiplies_bfloat16(place),
        dead_feature_window=min(1000, max(10, steps // 20)),
        lr_warm_up_steps=min(warmup, steps // 2),
        lr_decay_steps=steps // 5 * decay,
    )
    trainer, history, started = SAETrainer(settings, sae, iter(())), [], time.monotonic()

    def measured() -> SAEDictionary:
        dictionary = _for_raw_rows(sae, standardiser, metadata)
        step, held = trainer.n_training_steps, training.held_out
        active = sum(int(dictionary.encode(rows).count_nonzero()) for rows in held.split(1024)) / len(held)
        row = {"step": step, "rows": step * batch_size} | dictionary.evaluate(held)
        if not row["mse"] < float("inf"):
            raise FloatingPointError(
                f"Training diverged by step {step}: the error is not finite. Lower lr from {lr:g}."
            )
        history.append(row | {"l0": active, "seconds": time.monotonic() - started})
        if callback is not None:
            callback(dict(history[-1]))
        return dictionary

    batches = training.batches(batch_size, seed, 0, place)
    with torch.inference_mode(False), torch.enable_grad(), suppress(KeyboardInterrupt):
        for step, rows in zip(progress_bar(range(steps), kind, progress), batches, strict=False):
            if step % eval_every == 0:
                measured()
            trainer.maybe_reset_sparsity()
            trainer.step(standardiser(rows))
            trainer.n_training_steps += 1
    done = trainer.n_training_steps
    history[:] = [row for row in history if row["step"] < done]
    callback = callback if done == steps else None
    result = measured()
    result.history, result.finished = of_kind("training", pd.DataFrame(history)), done == steps
    result.measure_levels(training.sample)
    result.trained_on = training.read_record.hashes()
    if not result.finished:
        message = f"Training stopped at step {done} of {steps}: it was interrupted, or the data ran out."
        warnings.warn(message, stacklevel=2)
    return result


def _untrained(kind: str, d_model: int, width: int, steps: int, options: dict[str, Any]) -> Any:
    """On the CPU, so that a seed means the same everywhere. The defaults suit standardised rows."""
    k, ramp = min(32, width), max(1, steps // 10)
    l1 = {"l1_coefficient": 2.0, "l1_warm_up_steps": ramp}
    defaults: dict[str, dict[str, Any]] = {
        "topk": {"k": k},
        "batchtopk": {"k": k, "topk_threshold_lr": max(0.01, min(1, 20 / steps))},
        "standard": l1,
        "jumprelu": {
            "jumprelu_sparsity_loss_mode": "tanh",
            "l0_coefficient": 2.0,
            "l0_warm_up_steps": ramp,
            "jumprelu_bandwidth": 2.0,
            "jumprelu_init_threshold": 0.1,
            "pre_act_loss_coefficient": 3e-6,
        },
        "p_anneal": l1 | {"anneal_start": steps // 4, "anneal_end": steps},
    }
    if not 0 < options.get("k", 1) <= width:
        raise ValueError(f"k must be from 1 to the width, {width}, but is {options['k']!r}.")
    sae_class, config_class = get_sae_training_class(kind)
    known = {field.name for field in fields(config_class)} - {field.name for field in fields(SAEConfig)}
    if unknown := sorted(options.keys() - known):
        raise TypeError(
            f"A {kind!r} SAE has no option {listing(unknown)}. It has {listing(sorted(known), 20)}."
        )
    return sae_class(config_class(d_in=d_model, d_sae=width, **defaults[kind] | options))


@torch.no_grad()
def _for_raw_rows(sae: Any, standardiser: Standardiser, metadata: SAEMetadata) -> SAEDictionary:
    folded = for_inference(sae)
    folded.W_enc.data /= standardiser.scale
    folded.W_dec.data *= standardiser.scale
    folded.b_dec.data = folded.b_dec * standardiser.scale + standardiser.centre
    folded.cfg.metadata = SAEMetadata(**folded.cfg.metadata.to_dict() | metadata.to_dict())
    return SAEDictionary(folded)
