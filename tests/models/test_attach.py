"""Attaching, and the life of a hook: adding, replacing, nesting, removing and copying."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import tiny
import tokmix_lens as tml
from tiny import TEXTS, assert_close, assert_differs, log_probs, own_generate, own_logits

IDS = torch.tensor([[0, 300, 410, 350, 512]])
on_lens = pytest.mark.parametrize("host", tiny.LENS_HOSTS)


def test_importing_loads_no_model_library():
    code = (
        "import sys, tokmix_lens as tml; assert 'torch' not in sys.modules;"
        "[getattr(tml, name) for name in tml.__all__ if not name.endswith(('sae', 'sae_lens', 'graph', "
        "'reproduce_conca'))];assert not {'transformers', 'transformer_lens', 'nnsight', 'sae_lens'} & "
        "set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_attach_returns_the_same_object_and_leaves_its_class_alone(model, host):
    before, method = own_logits(model, IDS), getattr(type(model), "add_hook", None)
    assert tml.attach(model) is model
    assert tml.attach(model).add_hook is model.add_hook
    assert getattr(type(model), "add_hook", None) is method
    assert torch.equal(own_logits(model, IDS), before)
    with pytest.raises((TypeError, AttributeError)):
        tiny.build(host).add_hook(tiny.direction(model).steer(alpha=4))


def test_running_a_cell_again_replaces_its_hook_in_place(model):
    joy, calm = tiny.direction(model), tiny.direction(model, seed=1)
    wanted = log_probs(model, hooks=[joy.steer(alpha=5), calm.ablate()])
    assert_differs(wanted, log_probs(model, hooks=[calm.ablate(), joy.steer(alpha=5)]), 1e-3)
    first = model.add_hook(joy.steer(alpha=2))
    model.add_hook(calm.ablate())
    model.add_hook(joy.steer(alpha=5))
    first.remove()
    assert torch.equal(log_probs(model), wanted)


def test_a_with_block_sets_an_attached_hook_aside_and_brings_it_back(model):
    joy = tiny.direction(model)
    weak, strong = (log_probs(model, hooks=[joy.steer(alpha)]) for alpha in (2, 6))
    model.add_hook(joy.steer(alpha=2))
    assert torch.equal(log_probs(model, hooks=[joy.steer(alpha=6)]), strong)
    assert torch.equal(log_probs(model), weak)


def test_hooks_of_one_kind_given_together_all_act(plain):
    joy = tiny.direction(plain)
    assert_close(log_probs(plain, hooks=[joy.steer(2), joy.steer(3)]), log_probs(plain, hooks=[joy.steer(5)]))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_pitfall_16_hooks_do_not_outlive_an_error(model, error):
    joy, before = tiny.direction(model), own_logits(model, IDS)

    def fail(*_):
        raise error

    failing = tiny.block(model, 2).register_forward_pre_hook(fail)
    with pytest.raises(error), failing, tml.hooked(model, joy.steer(alpha=4), joy.ablate()):
        tml.generate(model, TEXTS)
    assert torch.equal(own_logits(model, IDS), before)
    assert "generate" not in vars(getattr(model, "_module", model))


def test_pitfall_17_only_our_hooks_go(model):
    clean = own_logits(model, IDS)
    tiny.block(model, 0).register_forward_hook(lambda module, args, output: output * 1.5)
    theirs = own_logits(model, IDS)
    assert_differs(theirs, clean)
    with tml.hooked(model, tiny.direction(model, site=0).steer(alpha=4)), tml.record(model, 0):
        tml.capture(model, TEXTS, site=[0, 1])
    assert torch.equal(own_logits(model, IDS), theirs)


def test_the_unit_of_alpha_ignores_hooks_that_are_on_the_model(model, plain):
    tml.attach(model).add_hook(tiny.direction(plain, site=0).steer(alpha=30))
    tiny.block(model, 0).register_forward_hook(lambda module, args, output: output * 3)
    found, wanted = (tiny.direction(m, site=2).origin.typical_norm for m in (model, plain))
    assert found == pytest.approx(wanted, rel=1e-4)


@on_lens
def test_the_hosts_own_calls_still_work_and_reset_hooks_clears_ours(model):
    joy, clean = tiny.direction(model), own_logits(model, IDS)
    model.add_hook("blocks.0.hook_resid_post", lambda stream, hook: stream * 1.5)
    theirs = own_logits(model, IDS)
    handle = model.add_hook(joy.ablate())
    ours = own_logits(model, IDS)
    assert_differs(theirs, clean)
    assert_differs(ours, theirs)
    model.run_with_cache(IDS)
    model.run_with_hooks(IDS, fwd_hooks=[("blocks.1.hook_resid_post", lambda stream, hook: stream * 0)])
    assert torch.equal(own_logits(model, IDS), ours)
    model.reset_hooks()
    assert torch.equal(own_logits(model, IDS), clean)
    handle.remove()
    model.add_hook(joy.ablate(), is_permanent=True)
    model.reset_hooks()
    assert_differs(own_logits(model, IDS), clean)


@on_lens
@pytest.mark.parametrize("site", ["embed", 1, "final"])
def test_the_bare_form_works_on_a_model_that_we_never_saw(model, host, site):
    hook, stranger = tiny.direction(model, site).steer(alpha=4), tiny.build(host)
    with tml.hooked(model, hook):
        wanted = own_logits(model, IDS)
    assert_differs(wanted, own_logits(stranger, IDS))
    assert_close(stranger.run_with_hooks(IDS, fwd_hooks=[hook]), wanted)
    stranger.add_hook(*hook)
    assert_close(own_logits(stranger, IDS), wanted)


def test_the_bare_form_refuses_what_needs_positions(plain):
    joy = tiny.direction(plain)
    for hook in (joy.ablate(), joy.steer(positions="last"), joy.patch(torch.ones(2, 32), include_first=True)):
        with pytest.raises(ValueError, match="sees no mask"):
            _, _ = hook
        with pytest.raises(ValueError, match="sees no mask"):
            hook(torch.zeros(2, 3, 32))


def test_a_deep_copy_has_hooks_of_its_own(model):
    joy, clean = tiny.direction(model), log_probs(model)
    handle = model.add_hook(joy.steer(alpha=4, positions="last"))
    steered, twin = own_logits(model, IDS), copy.deepcopy(model)
    handle.remove()
    # nnsight can't trace its own deep copies, so their module is called directly.
    assert torch.equal(own_logits(getattr(twin, "_module", twin), IDS), steered)
    twin.add_hook(joy.steer(alpha=0))
    assert torch.equal(log_probs(twin), clean)
    twin.add_hook(joy.ablate())
    assert torch.equal(log_probs(model), clean)


def test_a_deleted_model_is_freed_while_its_results_live(host, examples):
    model = tiny.build(host)
    probe = tml.find_mixture(model, examples.text[:40], examples.label[:40], k=2, sites=[1])
    handle = model.add_hook(probe.direction("positive").ablate())
    handle.remove()
    weights = weakref.ref(next(tiny.block(model, 0).parameters()))
    del model
    if host != "transformers":  # The other hosts have reference cycles of their own.
        gc.collect()
    assert weights() is None


def test_processing_the_weights_after_attaching_is_noticed():
    model = tiny.build("bridge")
    joy = tiny.direction(model, site=1)
    raw = tml.capture(model, TEXTS, "final")
    model.enable_compatibility_mode(disable_warnings=True)
    processed = tml.capture(model, TEXTS, "final")
    assert (raw.origin.processing, processed.origin.processing) == ("raw", "processed")
    assert raw.origin.gain != pytest.approx(processed.origin.gain, abs=0.1)
    assert_differs(log_probs(model, hooks=[joy.steer(alpha=4)]), log_probs(model))


def test_an_unknown_architecture_says_how_to_name_its_blocks():
    model = tiny.build("transformers", "starcoder2")
    with pytest.raises(ValueError, match=r"attach\(model, blocks=.*'model.layers'"):
        tml.attach(model)
    with pytest.raises(ValueError, match=r"has no module 'model\.h'"):
        tml.attach(model, blocks="model.h", final_norm="model.norm")
    tml.attach(model, blocks="model.layers", final_norm="model.norm")
    assert_close(model.lm_head(tml.capture(model, TEXTS, "final").tensor), tml.logits(model, TEXTS))


def test_gemma_3_with_a_vision_tower():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=tiny.config("gemma3_text").to_dict(), vision_config=vision)
    model = tml.attach(
        tiny.randomise(transformers.Gemma3ForConditionalGeneration(config)), tokenizer=tiny.tokenizer()
    )
    assert_close(model.lm_head(tml.capture(model, TEXTS, "final").tensor), tml.logits(model, TEXTS))
    assert_differs(log_probs(model, hooks=[tiny.direction(model).ablate()]), log_probs(model), 1e-3)


def test_a_model_without_a_tokenizer_takes_ids():
    model = tiny.randomise(transformers.AutoModelForCausalLM.from_config(tiny.config("gpt2")))
    with pytest.raises(ValueError, match=r"attach\(model, tokenizer="):
        tml.capture(model, TEXTS, 0)
    assert_close(tml.logits(model, IDS), own_logits(model, IDS)[:, -1])


def test_wrong_arguments_are_named(plain):
    with pytest.raises(TypeError, match="load_model"):
        tml.attach("gpt2")
    with pytest.raises(ValueError, match="no LM head"):
        tml.attach(plain.transformer)
    joy = tiny.direction(plain)
    with pytest.raises(TypeError, match=r"steer\(alpha=4\).*Direction"):
        plain.add_hook(joy)
    with pytest.raises(TypeError, match="Wanted a Hook"):
        tml.logits(plain, TEXTS, hooks=[joy])


@pytest.mark.parametrize("host", ["transformer_lens", "nnsight", "transformers"])
def test_load_model_gives_the_same_model_on_each_host(host, plain):
    model = tml.load_model(tiny.checkpoint("gpt2"), host=host, device="cpu")
    joy = tiny.direction(plain)
    model.add_hook(joy.steer(alpha=4))
    assert_close(log_probs(model), log_probs(plain, hooks=[joy.steer(alpha=4)]))


def test_any_order_of_adding_and_removing_leaves_just_the_live_hooks(plain):
    directions = [tiny.direction(plain, site=seed % 2, seed=seed) for seed in range(3)]
    clean = log_probs(plain)

    @given(st.lists(st.tuples(st.booleans(), st.integers(0, 2), st.integers(1, 6)), max_size=8))
    def check(steps):
        live = {}
        for add, which, alpha in steps:
            if add:
                hook = directions[which].steer(alpha, positions="last" if alpha % 2 else "all")
                live[which] = hook, plain.add_hook(hook)
            elif which in live:
                live.pop(which)[1].remove()
        found = log_probs(plain)
        for _, handle in live.values():
            handle.remove()
        assert torch.equal(log_probs(plain), clean)
        assert torch.equal(log_probs(plain, hooks=[hook for hook, _ in live.values()]), found)

    check()


def named(model, name, seed):
    return tml.Direction(tiny.direction(model, seed=seed).vector, 1, model=model, name=name)


def test_a_list_that_is_added_acts_as_one_that_is_given(model):
    joy, calm = tiny.direction(model), tiny.direction(model, seed=1)
    hooks = [joy.steer(3, positions="last"), calm.ablate(), joy.steer(5)]
    clean, wanted = log_probs(model), log_probs(model, hooks=hooks)
    assert_differs(wanted, log_probs(model, hooks=hooks[1:]))
    model.add_hook(calm.ablate())
    for _ in range(2):
        handles = model.add_hook(hooks)
        assert torch.equal(log_probs(model), wanted)
    handles.remove()
    assert torch.equal(log_probs(model), clean)


def test_given_hooks_act_in_their_order_even_if_one_is_attached(plain):
    joy = tiny.direction(plain)
    hooks = [joy.steer(8), joy.ablate()]
    wanted = log_probs(plain, hooks=hooks)
    assert_differs(wanted, log_probs(plain, hooks=hooks[::-1]))
    plain.add_hook(hooks[1])
    assert torch.equal(log_probs(plain, hooks=hooks), wanted)


def test_a_refit_of_the_same_name_replaces_the_earlier_hook_and_says_so(model):
    first, refit, other = named(model, "joy", 0), named(model, "joy", 1), named(model, "calm", 2)
    wanted = log_probs(model, hooks=[refit.steer(), other.steer()])
    model.add_hook([first.steer(), other.steer()])
    with pytest.warns(UserWarning, match="replaces.*'joy'") as said:
        model.add_hook(refit.steer())
    assert said[0].filename == __file__
    assert torch.equal(log_probs(model), wanted)


def test_an_unnamed_direction_is_replaced_only_by_itself_or_a_copy(plain, tmp_path):
    folder, clean = tiny.direction(plain).save(tmp_path), log_probs(plain)
    plain.add_hook(tml.load(folder).steer(alpha=4))
    with pytest.warns(UserWarning, match="replaces"):
        plain.add_hook(tml.load(folder).steer(alpha=2))
    plain.add_hook(tiny.direction(plain, seed=1).steer(alpha=3))
    assert [hook.edit.alpha for hook in tml.active_hooks(plain)] == [2, 3]
    tml.clear_hooks(plain)
    assert torch.equal(log_probs(plain), clean)


def test_a_retrained_dictionary_replaces_the_hook_on_the_same_codes(plain):
    first, again = tiny.conca(), tiny.conca(steps=10)
    tml.attach(plain).add_hook([first.ablate(3), first.ablate(4)])
    with pytest.warns(UserWarning, match="replaces"):
        plain.add_hook(again.ablate(3))
    assert [hook.edit.source for hook in tml.active_hooks(plain)] == [again, first]


def test_a_block_does_not_mute_another_direction_of_the_same_name(plain):
    first, second = named(plain, "joy", 0), named(plain, "joy", 1)
    wanted = log_probs(plain, hooks=[first.steer(), second.steer()])
    plain.add_hook(first.steer())
    assert torch.equal(log_probs(plain, hooks=[second.steer()]), wanted)


def test_a_model_with_a_hook_on_is_freed_at_once():
    model = tml.attach(tiny.build("transformers"))
    model.add_hook(tiny.direction(model).steer(positions="last"))
    weights = weakref.ref(next(model.parameters()))
    del model
    assert weights() is None


def test_a_hooked_model_can_be_pickled(plain):
    tml.attach(plain).add_hook(tiny.direction(plain).ablate(positions="last"))
    assert torch.equal(own_generate(pickle.loads(pickle.dumps(plain)), IDS, 3), own_generate(plain, IDS, 3))


def test_weights_changed_through_data_are_noticed(plain):
    joy = tiny.direction(plain)
    for mine, other in zip(plain.parameters(), tiny.build("transformers", seed=1).parameters(), strict=True):
        mine.data.copy_(other)
    with pytest.raises(ValueError, match="another model"):
        plain.add_hook(joy.steer(alpha=4))
