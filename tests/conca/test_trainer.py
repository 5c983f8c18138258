import errno
import os
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch

import tiny
import tokmix_lens as tml
from tiny import assert_close, assert_same_weights, settings, trained
from tokmix_lens.conca import training_state
from tokmix_lens.conca.config import NORMS, SURROGATES

ROWS = torch.randn(700, 16, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.2, 2, 16) + 3


def stop_at(step, error=KeyboardInterrupt):
    def callback(row):
        if row["step"] == step:
            raise error

    return {"callback": callback, "eval_every": 1}


@pytest.mark.parametrize("surrogate", SURROGATES)
@pytest.mark.parametrize("norm", NORMS)
def test_every_variant_learns(norm, surrogate):
    conca = trained(ROWS, tiny.surrogate(norm=norm, surrogate=surrogate, steps=150, lr=1e-2, alpha=1e-3))
    assert list(conca.history) == ["step", "rows", "mse", "fvu", "penalty", "seconds"]
    assert conca.history.step.tolist() == [0, 100, 150]
    assert conca.history.fvu.iloc[-1] < min(0.02, conca.history.fvu[0] / 4)
    assert not conca.training


def test_the_penalty_falls_only_when_it_has_weight():
    strong, none = (
        trained(ROWS, tiny.surrogate(alpha=alpha, steps=100, lr=1e-2)).history.penalty for alpha in (0.5, 0)
    )
    assert strong.iloc[-1] < 0.7 * strong[0]
    assert none.iloc[-1] > 0.9 * none[0]


@pytest.mark.parametrize("norm", NORMS[:3])
def test_either_step_trains_the_same_dictionary(norm):
    a, b = (trained(ROWS, tiny.surrogate(norm=norm, step=step)) for step in ("plain", "collapsed"))
    assert_close(a.encode(ROWS), b.encode(ROWS), 1e-3)


def test_the_papers_setting_and_the_options_that_it_leaves_open():
    paper = tml.ConCAConfig.paper()
    assert (paper.width, paper.batch_size, paper.steps, paper.alpha) == (32768, 10000, 20000, 1e-4)
    assert [paper.rate(step) for step in (100, 200, 20000)] == [5e-5, 1e-4, 1e-4]
    conca = trained(ROWS, tml.ConCAConfig.paper(width=64, batch_size=64, steps=3))
    assert_close(conca.decoder.norm(dim=1), torch.ones(64))
    assert_close(conca.encoder, conca.decoder, 1e-3)
    assert not conca.centre.any()
    bare = trained(ROWS, tiny.surrogate(affine=False, tied=False, steps=1))
    assert (bare.gain == 1).all()
    assert not bare.shift.any()
    assert torch.cosine_similarity(bare.encoder, bare.decoder).mean().abs() < 0.1
    clipped = trained(ROWS, settings(clip=4)).decoder
    assert torch.equal(clipped, trained(ROWS.clamp(-4, 4)).decoder)
    assert not torch.equal(clipped, trained(ROWS).decoder)


@pytest.mark.parametrize(
    ("kind", "step"), [*((kind, "auto") for kind in tiny.VARIANTS), *((norm, "plain") for norm in NORMS)]
)
def test_pitfall_22_twenty_steps_equal_seven_and_thirteen(kind, step, tmp_path):
    config = tiny.variant(kind, step=step, steps=20)
    whole = trained(ROWS, config)
    with pytest.warns(UserWarning, match="stopped at step 7 of 20, because it was interrupted"):
        part = trained(ROWS, config, to=tmp_path / "stopped", **stop_at(7))
    assert (part.step, part.finished) == (7, False)
    assert_same_weights(trained(ROWS, config, resume=part), whole)
    assert_same_weights(trained(ROWS, config, to=tmp_path / "stopped"), whole)
    trained(ROWS, replace(config, steps=7), to=tmp_path / "short")
    assert_same_weights(trained(ROWS, config, to=tmp_path / "short"), whole)
    assert_same_weights(tml.load(tmp_path / "short"), whole)
    assert tml.load(tmp_path / "short").history.step.tolist() == [0, 7, 20]
    assert not torch.equal(trained(ROWS, replace(config, seed=1)).decoder, whole.decoder)


def test_a_run_resumes_after_its_average_has_left_its_weights(tmp_path):
    trained(ROWS, settings(steps=45), to=tmp_path)
    whole = trained(ROWS, settings(steps=60))
    assert_same_weights(trained(ROWS, settings(steps=60), to=tmp_path), whole)
    assert not torch.equal(trained(ROWS, settings(steps=60, average=False)).decoder, whole.decoder)


@pytest.mark.parametrize(("kind", "interrupt_at"), [("default", 3), ("layer", 12)])
def test_ctrl_c_in_the_middle_of_an_update_keeps_a_whole_step(kind, interrupt_at, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    adam, calls = training_state.adam, []

    def interrupted(*args, **kwargs):
        calls.append(adam(*args, **kwargs))
        if len(calls) == interrupt_at:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(training_state, "adam", interrupted)
        with pytest.warns(UserWarning, match="stopped at step 3"):
            part = trained(ROWS, tiny.variant(kind))
    assert_same_weights(trained(ROWS, part.config, resume=part), trained(ROWS, part.config))


def test_an_error_in_the_users_logger_keeps_the_run(tmp_path):
    with pytest.raises(ConnectionError):
        trained(ROWS, to=tmp_path, **stop_at(9, ConnectionError))
    with pytest.warns(UserWarning, match="at step 9 of 20"):
        tml.load(tmp_path)


def test_a_kill_during_a_checkpoint_leaves_the_one_before(tmp_path):
    torch.save(ROWS, tmp_path / "rows.pt")
    result = tiny.run_script(
        tmp_path,
        f"""
        import os, torch
        from tokmix_lens import ConCAConfig, train_conca
        calls = []
        os.fsync = lambda _: calls.append(0) or (len(calls) == 6 and os.kill(os.getpid(), 9))
        train_conca(torch.load("rows.pt"), {settings()!r}, to="run", checkpoint_every=5)
        """,
    )
    assert result.returncode == -signal.SIGKILL, result.stderr
    with pytest.warns(UserWarning, match="at step 5 of 20"):
        tml.load(tmp_path / "run")
    assert_same_weights(trained(ROWS, to=tmp_path / "run"), trained(ROWS))
    assert len(list((tmp_path / "run").glob("tensors-*"))) == 1


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill(row):
        if row["step"] == 12:
            patch.setattr(os, "fsync", full)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        trained(ROWS, to=tmp_path, checkpoint_every=5, callback=fill, eval_every=1)
    with pytest.warns(UserWarning, match="at step 10 of 20"):
        tml.load(tmp_path)
    assert_same_weights(trained(ROWS, to=tmp_path), trained(ROWS))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lr": 300.0, "warmup": 2000}, "held-out error rose"),
        (
            {"surrogate": "exp", "norm": "dropout", "standardise": False},
            r"exp\(z\) overflowed.*standardise=True",
        ),
    ],
)
def test_a_diverging_run_names_the_cause_and_keeps_its_last_good_checkpoint(changes, cause, tmp_path):
    with pytest.raises(FloatingPointError, match=f"{cause}.*last good checkpoint"):
        trained(ROWS * 100, tiny.surrogate(**changes), to=tmp_path, checkpoint_every=1)
    with pytest.warns(UserWarning, match="is a checkpoint"):
        kept = tml.load(tmp_path)
    assert kept.evaluate(ROWS * 100)["fvu"] < max(11, 11 * kept.history.fvu[0])


def test_another_run_is_not_continued(tmp_path):
    first = trained(ROWS, to=tmp_path)
    for data, config, message in [
        (ROWS, settings(lr=0.1, steps=30), "lr=0.002, not 0.1"),
        (ROWS.flip(0), settings(steps=30), "other data"),
        (ROWS, settings(steps=10), "more than steps=10"),
    ]:
        with pytest.raises(ValueError, match=message):
            trained(data, config, to=tmp_path)
    first.save(tmp_path)
    with pytest.raises(FileExistsError, match="run's checkpoint"):
        trained(ROWS, settings(steps=1)).save(tmp_path)
    assert_same_weights(trained(ROWS, to=tmp_path), first)
    with pytest.raises(ValueError, match="no optimiser state"):
        trained(ROWS, settings(steps=30), resume=first)
    assert trained(ROWS, settings(steps=2), to=tmp_path, overwrite=True).step == tml.load(tmp_path).step == 2


@pytest.mark.parametrize("kind", tiny.VARIANTS)
def test_pitfall_23_a_checkpoint_takes_raw_rows_and_metrics_are_in_raw_units(kind, tmp_path):
    small, rows = trained(ROWS[50:], tiny.variant(kind, width=8, steps=10), held_out=ROWS[:50]), ROWS * 100
    with pytest.warns(UserWarning, match="stopped"):
        trained(rows[50:], tiny.variant(kind, width=8), held_out=rows[:50], to=tmp_path, **stop_at(10))
    with pytest.warns(UserWarning, match="is a checkpoint"):
        large = tml.load(tmp_path)
    assert_close(large.encode(rows), small.encode(ROWS), 1e-3)
    error = (large.decode(large.encode(rows[:50])) - rows[:50]).square().sum(dim=1).mean().item()
    assert large.history.mse.iloc[-1] == pytest.approx(error, rel=1e-3)
    assert error == pytest.approx(1e4 * small.history.mse.iloc[-1], rel=1e-3)


def test_a_store_and_its_rows_in_memory_train_the_same_dictionary(plain, tmp_path):
    store = tml.capture(plain, tiny.corpus(), 1, pool="tokens", to=tmp_path, shard_tokens=500)
    assert_same_weights(trained(store), trained(store[:]))


def test_a_live_model_trains_and_resumes_without_running_what_came_before(plain, tmp_path):
    def live():
        return tml.stream(plain, tiny.corpus(), 1, memory=600 * 4 * tiny.D_MODEL)

    passes = []
    tiny.block(plain, 0).register_forward_hook(lambda *_: passes.append(1))
    whole = trained(live(), settings(steps=50))
    n_whole = len(passes)
    assert whole.history.penalty.iloc[-1] < whole.history.penalty[0] - 0.05
    assert whole.evaluate(tiny.token_rows())["fvu"] < 1e-6
    assert whole.site == 1
    trained(live(), settings(steps=47), to=tmp_path)
    passes.clear()
    assert_same_weights(trained(live(), settings(steps=50), to=tmp_path), whole)
    assert len(passes) < n_whole / 2


def test_batches_that_run_out_keep_the_run():
    with pytest.warns(UserWarning, match="step 5 of 20, because the data ran out"):
        assert trained(iter(ROWS.split(100))).step == 5
    assert trained(list(ROWS.split(100))).finished


def test_training_works_in_any_mode_and_leaves_the_users_state_alone():
    state, rows = torch.get_rng_state(), ROWS.clone()
    with torch.inference_mode(), torch.autocast("cpu"):
        inside = trained(rows, tiny.surrogate(norm="dropout"))
    assert_same_weights(
        inside, trained(ROWS.double().numpy(), tiny.surrogate(norm="dropout", steps=np.int64(20)))
    )
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(rows, ROWS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm": "rms"}, "norm must be one of"),
        ({"surrogate": "relu"}, "surrogate must be one of"),
        ({"width": 0}, "width must be a whole number"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"lr": float("nan")}, "lr must be a finite number above 0"),
        ({"alpha": -1}, "alpha must be a finite number from 0"),
        ({"affine": "no"}, "True or False"),
        ({"norm": "group", "width": 30}, "4 equal groups"),
        ({"dropout": 1}, "below 1"),
        ({"norm": "dropout", "step": "collapsed"}, "no collapsed step"),
    ],
)
def test_bad_settings(changes, message):
    with pytest.raises(ValueError, match=message):
        tml.ConCAConfig(objective="surrogate", **changes)
