"""Train a ConCA dictionary."""

import math
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from tokmix_lens.activations.training_data import as_training_data
from tokmix_lens.conca import checkpoints
from tokmix_lens.conca.conca_dictionary import KIND, ConCA
from tokmix_lens.conca.config import ConCAConfig
from tokmix_lens.conca.training_state import Run
from tokmix_lens.core import saving, torchrun
from tokmix_lens.core.checks import check_count
from tokmix_lens.core.messages import argument
from tokmix_lens.core.progress import progress_bar
from tokmix_lens.core.table_kinds import of_kind
from tokmix_lens.dictionaries.reconstruction_error import batches_for

_CHECKPOINT_SECONDS = 300
_DIVERGED = 10
"""A run has diverged once its held-out error is this many times both its first and the data's variance."""


def train_conca(
    data: Any,
    config: ConCAConfig | None = None,
    *,
    to: str | os.PathLike[str] | None = None,
    resume: ConCA | None = None,
    overwrite: bool = False,
    held_out: Any = None,
    callback: Callable[[dict[str, float]], Any] | None = None,
    eval_every: int = 100,
    checkpoint_every: int | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
) -> ConCA:
    """Train a dictionary, and return it with its held-out metrics in `.history`.

    Ctrl-C stops the run and returns it as far as it got, with a warning. Under `torchrun` every rank
    passes the same data and gets the same dictionary.

    Args:
        data: `Activations` in memory or on disk, a `stream`, a tensor `[n, d_model]`, or any iterable of
            such tensors.
        config: By default `ConCAConfig()`.
        to: A folder for checkpoints and the result. A run that is there goes on, and `steps` may grow.
        resume: A dictionary from a run that was stopped, to go on from.
        overwrite: Discard the run in `to`.
        held_out: Rows for the metrics. By default a twentieth of the data is set aside, up to 8,192 rows.
        callback: Called with each new row of the history, as a dict; `wandb.log` fits.
        eval_every: Steps between those rows.
        checkpoint_every: Steps between checkpoints. By default there is one every five minutes.
        device: By default CUDA if there is one.
        progress: Show a bar when the job takes more than a second.

    Raises:
        FloatingPointError: The run diverged. The last good checkpoint stays in `to`.
    """
    config = (resume.config if isinstance(resume, ConCA) else ConCAConfig()) if config is None else config
    if not isinstance(config, ConCAConfig) or not isinstance(resume, ConCA | None):
        raise TypeError(
            f"Wanted config=ConCAConfig(...) and a dictionary for resume=, but got a "
            f"{type(config).__name__} and a {type(resume).__name__}. To go on from a folder, pass it as to=."
        )
    if to is None and (overwrite or checkpoint_every):
        raise ValueError("overwrite= and checkpoint_every= need a folder. Pass to=, or drop them.")
    check_count("eval_every", eval_every)
    if checkpoint_every is not None:
        check_count("checkpoint_every", checkpoint_every)
    team, folder = torchrun.join(), None if to is None else Path(to).expanduser()
    place = torch.device(torchrun.default_device() if device is None else device)
    lock = saving.locked(folder, KIND) if folder is not None and team.leads else nullcontext()
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(place.type, enabled=False), lock:
        run = Run(config, as_training_data(data, held_out, team, device=place), place, team)
        job = _Job(run, folder, callback if team.leads else None)
        job.start(resume, overwrite)
        return job.train(eval_every, checkpoint_every, progress and team.leads)


class _Job:
    """The loop around a `Run`: metrics, checkpoints, and the ways in which it can end."""

    def __init__(self, run: Run, folder: Path | None, callback: Callable[..., Any] | None) -> None:
        self.run, self.training, self.folder, self.callback = run, run.training, folder, callback
        self.history: list[dict[str, float]] = []
        self.saved_step: int | None = None
        self._started = self._saved_at = time.monotonic()

    def start(self, earlier: ConCA | None, overwrite: bool) -> None:
        """Go on from `earlier` or from the folder, or else begin."""
        run, folder = self.run, self.folder
        if folder is not None and (folder / saving.MANIFEST).exists() and not overwrite:
            if earlier is not None:
                raise FileExistsError(
                    f"{folder} holds a run, and resume= is another. Drop one, or pass overwrite=True."
                )
            earlier = ConCA.from_saved(saving.read(folder, KIND))
            remedy = f"Choose another folder, or pass {argument('overwrite', True)} to start again."
            checkpoints.resume(run, earlier, f"The run in {folder}", remedy)
            self.saved_step = run.step
        elif earlier is not None:
            checkpoints.resume(run, earlier, "The dictionary to resume", "Start a new run.")
        self._check_ranks_agree()
        self._batches = self.training.batches(run.config.batch_size, run.config.seed, run.step, run.device)
        if earlier is not None:
            if (
                self.training.read_record.expects_more
            ):  # Finding the next batch passes what was read, and checks it.
                self._batches = chain(list(islice(self._batches, 1)), self._batches)
            self.history = earlier.history.to_dict("records")
            self._started -= self.history[-1]["seconds"]
        else:
            self._log()
        if folder is not None and run.ranks.leads and self.saved_step is None:
            self._checkpoint()  # So that a folder that can't take one is found out now.

    def train(self, eval_every: int, checkpoint_every: int | None, progress: bool) -> ConCA:
        run = self.run
        try:
            with progress_bar(None, "train", progress, total=run.config.steps, done=run.step) as bar:
                self._loop(eval_every, checkpoint_every, bar)
            cause = "the data ran out and can't be read again"
        except KeyboardInterrupt:
            cause = "it was interrupted"
        except FloatingPointError:
            raise
        except Exception:
            if self.folder is not None:
                with suppress(Exception):  # The first error is the one to report.
                    self._checkpoint()
            raise
        if self.history[-1]["step"] != run.step:
            self._log(call_back=False)
        conca = self._checkpoint()
        if conca.finished:
            conca.resumable = None
            run.ranks.wait()
        else:
            how = "run it again" if self.folder else "pass it to train_conca as resume="
            warnings.warn(
                f"Training stopped at step {run.step} of {run.config.steps}, because {cause}. The dictionary "
                f"is as far as it got; to go on, {how}.",
                stacklevel=3,
            )
        return conca

    def _loop(self, eval_every: int, checkpoint_every: int | None, bar: Any) -> None:
        run, config = self.run, self.run.config
        while run.step < config.steps and (rows := next(self._batches, None)) is not None:
            error, penalty, gradient = run.measure(rows)
            if not math.isfinite(error + penalty + gradient):
                raise self._diverged(run.objective.why_not_finite(error, penalty))
            with _uninterrupted():
                run.update()
            bar.update()
            if run.step % eval_every == 0 or run.step == config.steps:
                bar.set_postfix(fvu=self._log()["fvu"], refresh=False)
            late = time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS
            due = run.step % checkpoint_every == 0 if checkpoint_every else late
            if due and self.folder is not None and run.ranks.leads and run.step < config.steps:
                self._checkpoint()

    def _log(self, call_back: bool = True) -> dict[str, float]:
        conca, config, objective = self.run.dictionary(), self.run.config, self.run.objective
        metrics, penalty = self._checked_error(conca), 0.0
        held_out = self.training.held_out[:: max(1, len(self.training.held_out) // objective.held_out_rows)]
        for rows in batches_for(conca, held_out, max(64, 2**23 // config.width)):
            penalty += objective.penalty(conca.encode_rows(rows)).sum().item()
        row = {"step": conca.step, "rows": conca.step * config.batch_size} | metrics
        row |= {"penalty": penalty / len(held_out), "seconds": time.monotonic() - self._started}
        self.history.append(row)
        if call_back and self.callback is not None:
            self.callback(dict(row))
        return row

    def _checked_error(self, conca: ConCA) -> dict[str, float]:
        metrics = conca.evaluate(self.training.held_out)
        first = self.history[0] if self.history else metrics
        rose = metrics["mse"] > _DIVERGED * first["mse"] and metrics["fvu"] > _DIVERGED
        if rose or not math.isfinite(metrics["mse"]):
            raise self._diverged(f"the held-out error rose from {first['mse']:.3g} to {metrics['mse']:.3g}")
        return metrics

    def _checkpoint(self) -> ConCA:
        conca = checkpoints.snapshot(self.run)
        conca.history = of_kind("training", pd.DataFrame(self.history))
        if self.folder is not None and self.run.ranks.leads:
            self._checked_error(conca)
            conca.save(self.folder)
            self.saved_step, self._saved_at = conca.step, time.monotonic()
        return conca

    def _diverged(self, cause: str) -> FloatingPointError:
        message = f"Training diverged at step {self.run.step}: {cause}. {self.run.objective.remedies()}."
        if self.saved_step is not None:
            message += f" {self.folder} keeps the last good checkpoint, of step {self.saved_step}."
        return FloatingPointError(message)

    def _check_ranks_agree(self) -> None:
        team, device = self.run.ranks, self.run.device
        mark, step = checkpoints.mark_of(self.training).to(device), torch.tensor(self.run.step, device=device)
        team.add(mark, step)
        if step != self.run.step * team.size or not checkpoints.same_data(self.training, mark / team.size):
            raise ValueError(
                "The ranks have different data or checkpoints. Give every rank the same data, and a to= "
                "folder that they share: the trainer splits each batch among them."
            )


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C, which would leave some weights a step ahead of the others."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or previous is None:
        yield
        return
    held = []
    signal.signal(signal.SIGINT, lambda *_: held.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if held:
        signal.raise_signal(signal.SIGINT)
