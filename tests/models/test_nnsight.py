"""Hooks inside the user's own nnsight blocks."""

import pytest
import torch
from nnsight import TransformersModel

import tiny
import tokmix_lens as tml
from tiny import TEXTS, assert_close, assert_differs, log_probs


@pytest.fixture
def wrapped():
    return tiny.build("nnsight")


@pytest.mark.parametrize("architecture", ["gpt2", "bloom"])
def test_calling_a_hook_in_a_trace_equals_attaching_it(architecture):
    model = tiny.build("nnsight", architecture)
    hook = tiny.direction(model).steer(alpha=4)
    layer = model.transformer.h[1]
    with model.trace(TEXTS[1]):
        layer.output = hook(layer.output)
        logits = model.output.logits.save()
    assert_close(logits[:, -1], tml.logits(model, TEXTS[1], hooks=[hook], bos=False))
    assert_differs(logits[:, -1], tml.logits(model, TEXTS[1], bos=False))


def test_calling_a_hook_at_each_step_of_generate_equals_attaching_it(wrapped):
    hook, layer = tiny.direction(wrapped).steer(alpha=12), wrapped.transformer.h[1]
    options = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": None}
    with wrapped.generate(TEXTS[1], **options) as tracer:
        for _ in tracer.iter[:5]:
            layer.output = hook(layer.output)
        in_trace = tracer.result.save()
    plain = wrapped.generate(TEXTS[1], **options)
    wrapped.add_hook(hook)
    assert torch.equal(wrapped.generate(TEXTS[1], **options), in_trace)
    assert not torch.equal(plain, in_trace)


def test_merged_invokes_each_get_their_own_last_token(wrapped):
    hook = tiny.direction(wrapped).steer(alpha=6, positions="last")
    wrapped.add_hook(hook)
    with wrapped.trace() as tracer:
        with tracer.invoke(TEXTS[2]):
            short = wrapped.output.logits.save()
        with tracer.invoke(TEXTS[1]):
            long = wrapped.output.logits.save()
    assert_close(torch.cat([short, long])[:, -1], tml.logits(wrapped, [TEXTS[2], TEXTS[1]], bos=False))


def test_a_hook_can_be_added_inside_a_trace(wrapped, plain):
    hook = tiny.direction(plain).steer(alpha=4)
    tml.attach(wrapped)
    with wrapped.trace(TEXTS[1]):
        wrapped.add_hook(hook)
        logits = wrapped.output.logits.save()
    assert_close(logits[:, -1], tml.logits(plain, TEXTS[1], hooks=[hook], bos=False))


def test_a_block_opened_inside_a_trace_holds_for_the_traced_pass(wrapped, plain):
    hook = tiny.direction(plain).steer(alpha=4)
    with wrapped.trace(TEXTS[1]):  # noqa: SIM117
        with tml.hooked(wrapped, hook):
            logits = wrapped.output.logits.save()
    assert_close(logits[:, -1], tml.logits(plain, TEXTS[1], hooks=[hook], bos=False))


@pytest.mark.filterwarnings("error:.*was replaced after nnsight")
def test_nnsight_still_finds_its_own_forward_on_a_hooked_block(wrapped):
    with tml.hooked(wrapped, tiny.direction(wrapped).steer()):
        assert "self_attn" in str(wrapped.transformer.h[1].source)


def test_a_lazy_model_is_loaded_before_it_is_hooked(plain):
    lazy = TransformersModel(tiny.checkpoint("gpt2"), task="text-generation", tokenizer=tiny.tokenizer())
    assert not lazy.dispatched
    hook = tiny.direction(plain).ablate()
    tml.attach(lazy).add_hook(hook)
    assert_close(log_probs(lazy), log_probs(plain, hooks=[hook]))


def test_remote_runs_are_refused_only_while_hooks_are_attached(wrapped):
    hook, layer = tiny.direction(wrapped).steer(alpha=4), wrapped.transformer.h[1]
    with wrapped.add_hook(hook):
        for start in (wrapped.trace, wrapped.generate):
            with pytest.raises(ValueError, match="don't travel"):
                start(TEXTS[1], remote="local")
    assert "Direction" in hook.edit.source._repr_html_()  # Showing it leaves nothing that can't be sent.
    with wrapped.trace(TEXTS[1], remote="local"):
        layer.output = hook(layer.output)
        logits = wrapped.output.logits.save()
    assert_close(logits[:, -1], tml.logits(wrapped, TEXTS[1], hooks=[hook], bos=False))
