"""Random sequences of adding, nesting and removing hooks, against a list of what should act."""

import functools
from contextlib import ExitStack

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
import tokmix_lens as tml
from brought import compiled, in_thread, lora

IDS = [[0, 40, 41, 42]]
STEP = st.tuples(
    st.sampled_from(["add", "add", "enter", "enter", "exit", "remove", "clear"]),
    st.integers(0, 2),
    st.integers(1, 9),
)


@functools.cache
def setting(host):
    model, twin = (tiny.build(host if host in tiny.HOSTS else "transformers") for _ in range(2))
    if host == "compiled":
        model = compiled(model)
    elif host == "lora":
        model, twin = lora(model), lora(twin).merge_and_unload()
    return model, twin, [tiny.direction(model, site, seed) for seed, site in enumerate((0, 1, 1))]


@pytest.mark.parametrize("host", [*tiny.HOSTS, "compiled", "lora", "threads"])
@settings(max_examples=15)
@given(steps=st.lists(STEP, max_size=12))
def test_the_newest_hook_of_each_direction_acts(host, steps):
    model, twin, directions = setting(host)
    before, live, handles, scopes = tml.logits(model, IDS), [], [], []
    run = in_thread if host == "threads" else lambda job: job()
    with ExitStack() as cleanup:
        cleanup.callback(tml.clear_hooks, model)
        for action, which, alpha in steps:
            entry = (action, which, directions[which].steer(alpha, positions="last" if alpha % 2 else "all"))
            if action == "add":
                live = [*(each for each in live if each[:2] != entry[:2]), entry]
                handles.append((run(functools.partial(model.add_hook, entry[2])), entry))
            elif action == "enter":
                scope = cleanup.enter_context(ExitStack())
                scope.enter_context(tml.hooked(model, entry[2]))
                live.append(entry)
                scopes.append((scope, entry))
            elif action == "exit" and scopes:
                scope, gone = scopes.pop()
                scope.close()
                live = [each for each in live if each is not gone]
            elif action == "remove" and handles:
                handle, gone = handles[alpha % len(handles)]
                run(handle.remove)
                live = [each for each in live if each is not gone]
            elif action == "clear":
                tml.clear_hooks(model)
                live = []
            wanted = list({which: hook for _, which, hook in live}.values())
            assert {hook.edit for hook in tml.active_hooks(model)} == {hook.edit for hook in wanted}
            logits = tml.logits(twin, IDS, hooks=wanted)
            tiny.assert_close(run(lambda: tml.logits(model, IDS)), logits)
            if host not in tiny.HOSTS:
                tiny.assert_close(run(lambda: tiny.own_logits(model, torch.tensor(IDS)))[:, -1], logits)
    assert torch.equal(tml.logits(model, IDS), before)
