"""One training step at the paper's size, optimiser included, beside plain autograd and SAE-Lens's SAEs.

Each rival runs in a process of its own, so that its peak memory is its own. Arguments, all optional:
d_model, width, batch size, and the rivals to run.
"""

import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

import tokmix_lens as tml
from benchmarks.conca import formula as conca_formula

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def ours(rows, width, onednn=True, **changes):
    from tokmix_lens.activations.training_data import as_training_data
    from tokmix_lens.conca.training_state import Run

    torch.backends.mkldnn.enabled = onednn
    run = Run(tml.ConCAConfig(width=width, batch_size=len(rows), **changes), as_training_data(rows), DEVICE)
    return lambda: (run.measure(rows), run.update())


def plain_autograd(rows, width):
    from tokmix_lens.conca.surrogate_objective import Surrogate

    config = tml.ConCAConfig(objective="surrogate", norm="layer", width=width, penalty_rows=None)
    initial = Surrogate(config, rows.shape[1]).initial_weights(rows)
    weights = [weight.to(DEVICE).requires_grad_() for weight in initial]
    optimiser = torch.optim.Adam(weights, 1e-4, fused=True)

    def step():
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
            error, cost = conca_formula.terms(weights, rows, config)
        optimiser.zero_grad()
        (error + config.alpha * cost).backward()
        optimiser.step()

    return step


def sae(rows, width, kind, **options):
    import sae_lens
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    sizes = {"d_in": rows.shape[1], "d_sae": width, "device": DEVICE.type}
    model = getattr(sae_lens, f"{kind}TrainingSAE")(
        getattr(sae_lens, f"{kind}TrainingSAEConfig")(**sizes, **options)
    )
    config = SAETrainerConfig(
        total_training_samples=10**9,
        train_batch_size_samples=len(rows),
        lr_end=3e-4,
        device=DEVICE.type,
        autocast=DEVICE.type == "cuda",
    )
    trainer = SAETrainer(config, model, iter(()))
    return lambda: trainer.step(rows)


RIVALS = {
    "default": ours,
    "default-without-onednn": partial(ours, onednn=False),
    "layer": partial(ours, objective="surrogate", norm="layer"),
    "exact": partial(ours, objective="surrogate", norm="layer", penalty_rows=None),
    "exact-without-onednn": partial(
        ours, objective="surrogate", norm="layer", penalty_rows=None, onednn=False
    ),
    "batch": partial(ours, objective="surrogate", norm="batch"),
    "group": partial(ours, objective="surrogate", norm="group"),
    "plain-autograd": plain_autograd,
    "sae-standard": partial(sae, kind="Standard"),
    "sae-topk": partial(sae, kind="TopK", k=32),
}


def measure(name, d_model, width, batch_size):
    """Median seconds a step, and peak bytes: the whole process's on a CPU, the allocator's on a GPU."""
    step, seconds = RIVALS[name](torch.randn(batch_size, d_model, device=DEVICE), width), []
    while len(seconds) < 4 or sum(seconds[1:]) < 2:
        start = time.perf_counter()
        step()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return statistics.median(
        seconds[1:]
    ), torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else peak


if __name__ == "__main__":
    sizes, results = [int(size) for size in sys.argv[1:4]] or [512, 32768, 10000], {}
    for name in sys.argv[4:] or [name for name in RIVALS if DEVICE.type == "cpu" or "onednn" not in name]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, peak = results[name] = process.submit(measure, name, *sizes).result()
        first = next(iter(results.values()))
        print(
            f"{name:<24}{seconds:9.4f} s {seconds / first[0]:6.1f}x",
            f"{peak / 1e9:7.2f} GB {peak / first[1]:5.1f}x",
            flush=True,
        )
