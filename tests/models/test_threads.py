"""Threads that share one model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tiny
import tokmix_lens as tml
from brought import in_thread, together
from tiny import TEXTS, assert_close, assert_differs, log_probs, own_generate, own_logits

SHORT, LONG = torch.arange(10, 14)[None], torch.arange(40, 49)[None]


def test_each_call_equals_its_solo_run(model, host):
    joy = tiny.direction(model)
    runner = getattr(model, "_module", model)  # nnsight's own traces can't share a model.

    def recorded():
        with tml.hooked(model, joy.steer(-20, positions="last")), tml.record(model, 2) as seen:
            own_generate(runner, LONG, 3)
        return seen.activations.tensor

    jobs = [
        lambda: tml.generate(model, TEXTS, max_new_tokens=3, hooks=[joy.steer(20, positions="generated")]),
        lambda: tml.logits(model, LONG).tolist(),
        lambda: tml.capture(model, TEXTS, [0, 2], hooks=[joy.ablate()])[2].tensor.tolist(),
        lambda: own_generate(runner, SHORT, 3).tolist(),
        lambda: tml.activation_patching(model, [[0, 5, 6]], [[0, 7, 6]], (8, 9)).patched.tolist(),
        recorded,
    ]
    model.add_hook(tiny.direction(model, 0, seed=1).steer(12, positions="last"))
    before, found = own_logits(model, LONG), together(jobs, 2)
    for job, results in zip(jobs[:-1], found, strict=False):
        assert results == [job()] * 2
    # When another thread's generate ends, a bridge may compute its prompt again, which rounds differently.
    assert_close(torch.stack(found[-1]), recorded().expand(2, -1, -1))
    assert torch.equal(own_logits(model, LONG), before)


@pytest.mark.parametrize("host", [host for host in tiny.HOSTS if "bridge" not in host])  # Those take turns.
def test_measuring_a_model_leaves_other_threads_their_hooks(model):
    runner, found = getattr(model, "_module", model), []
    tml.attach(model).add_hook(tiny.direction(model, 0).steer(8, positions="last"))
    tiny.block(model, 1).register_forward_hook(lambda module, args, output: output * 2)
    wanted = own_logits(runner, SHORT)

    def run_another_thread_meanwhile(*_):
        handle.remove()
        found.append(in_thread(lambda: own_logits(runner, SHORT)))

    handle = torch.nn.modules.module.register_module_forward_pre_hook(run_another_thread_meanwhile)
    with handle:
        tiny.direction(model, 2)
    assert torch.equal(found[0], wanted)


def test_a_hosts_own_generate_is_undisturbed_with_no_hook_on(model):
    runner = getattr(tml.attach(model), "_module", model)
    jobs = [lambda ids=ids: own_generate(runner, ids, 4).tolist() for ids in (SHORT, LONG.expand(2, -1))]
    jobs.append(lambda: tml.logits(model, TEXTS).tolist())
    for job, results in zip(jobs, together(jobs), strict=True):
        assert results == [job()] * 3


def test_dropout_stays_off_until_the_last_call_ends(plain):
    wanted = log_probs(plain)
    plain.train()
    for results in together([lambda: log_probs(plain)] * 3, 5):
        assert_close(torch.stack(results), wanted.expand(5, -1, -1))
    assert all(module.training for module in plain.modules())


def test_a_block_holds_for_the_thread_that_it_streams_from(plain):
    joy, both_inside = tiny.direction(plain), threading.Barrier(2)

    def stream(alpha, wait=lambda: None):
        with tml.hooked(plain, joy.steer(alpha, positions="generated")):
            wait()
            found = in_thread(lambda: own_generate(plain, SHORT, 4).tolist())
            wait()
        return found

    wanted = []
    for alpha in (30, -30):
        with tml.hooked(plain, joy.steer(alpha, positions="generated")):
            wanted.append(own_generate(plain, SHORT, 4).tolist())
    assert wanted[0] != wanted[1]
    assert [stream(30), stream(-30)] == wanted
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda alpha: stream(alpha, lambda: both_inside.wait(60)), (30, -30))) == wanted
    assert threading.Thread.start.__code__.co_filename == threading.__file__


def test_a_block_of_the_main_thread_holds_for_an_older_pool(plain):
    hook = tiny.direction(plain).steer(8)
    with ThreadPoolExecutor(1) as pool:
        before = pool.submit(log_probs, plain).result()
        with tml.hooked(plain, hook):
            found = pool.submit(log_probs, plain).result()
    assert_differs(found, before)
    assert torch.equal(found, log_probs(plain, hooks=[hook]))


@pytest.mark.parametrize(
    "call",
    [
        lambda model, hook: tml.kl(model, [hook], TEXTS),
        lambda model, hook: tml.logits(model, TEXTS, hooks=[hook]),
        lambda model, hook: tml.generate(model, TEXTS, max_new_tokens=2, hooks=[hook]),
        lambda model, hook: tml.capture(model, TEXTS, 1, hooks=[hook]),
    ],
)
def test_hooks_given_to_a_call_reach_no_other_thread(plain, call):
    hook, wanted, found = tiny.direction(plain).steer(8), own_logits(plain, SHORT), []

    def run_another_thread_meanwhile(*_):
        if threading.current_thread() is threading.main_thread():
            found.append(in_thread(lambda: own_logits(plain, SHORT)))

    with tiny.block(plain, 0).register_forward_pre_hook(run_another_thread_meanwhile):
        call(plain, hook)
    assert found
    assert all(torch.equal(each, wanted) for each in found)
