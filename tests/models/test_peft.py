"""Models with PEFT adapters."""

import copy
from contextlib import contextmanager

import peft
import pytest
import torch

import tiny
import tokmix_lens as tml
from brought import lora
from tiny import TEXTS, assert_close, assert_differs, log_probs


def llama():
    return tiny.build("transformers", "llama")


@contextmanager
def scaled_to_zero(model):
    with peft.helpers.rescale_adapter_scale(model, 0.0):
        yield


@contextmanager
def switched(model):
    model.set_adapter("untrained")
    yield
    model.set_adapter("default")


@pytest.mark.parametrize("off", [peft.PeftModel.disable_adapter, scaled_to_zero, switched])
def test_the_model_check_and_the_norm_follow_the_active_adapter(off):
    model, base = lora(llama()), tiny.direction(llama())
    model.add_adapter("untrained", peft.LoraConfig(target_modules=["q_proj"]))
    tuned = tiny.direction(model)
    assert tuned.origin.typical_norm != pytest.approx(base.origin.typical_norm, rel=1e-3)
    with off(model):
        assert tiny.direction(model).origin.typical_norm == pytest.approx(base.origin.typical_norm)
        assert_close(log_probs(model, hooks=[base.steer()]), log_probs(llama(), hooks=[base.steer()]))
        with pytest.raises(ValueError, match="another model"):
            tuned.check(model)
    tuned.check(model)
    with pytest.raises(ValueError, match="another model"):
        base.check(model)


@pytest.mark.parametrize(
    "options",
    [{"where": ["lm_head"]}, {"where": ["lm_head", "v_proj"], "use_dora": True}, {"where": ["embed_tokens"]}],
)
def test_an_adapter_gives_what_its_merged_model_gives(options):
    model = lora(llama(), **options)
    merged = copy.deepcopy(model).merge_and_unload()
    hooks = [tiny.direction(model).steer(8, positions="generated")]
    assert_close(tml.unembedding(model).atoms, tml.unembedding(merged).atoms)
    assert_close(log_probs(model, hooks=hooks), log_probs(merged, hooks=hooks))
    assert_differs(log_probs(model), log_probs(llama()))
    model.add_hook(hooks)
    assert tml.generate(model.merge_and_unload(), TEXTS) == tml.generate(merged, TEXTS, hooks=hooks)


def test_a_head_that_was_trained_whole_is_the_one_that_is_read():
    model = lora(llama(), ["q_proj"], modules_to_save=["lm_head"])
    model.get_output_embeddings().modules_to_save["default"].weight.data.mul_(2)
    atoms = tml.unembedding(llama()).atoms
    assert_close(tml.unembedding(model).atoms, 2 * atoms)
    with model.disable_adapter():
        assert_close(tml.unembedding(model).atoms, atoms)


def test_nnsight_can_hold_a_model_with_an_adapter():
    from nnsight import NNsight

    model, ids = NNsight(lora(llama())), torch.tensor([[0, 40, 41]])
    hook = tiny.direction(model).steer(8, positions="last")
    model.add_hook(hook)
    assert_close(tiny.own_logits(model._module, ids)[:, -1], tml.logits(lora(llama()), ids, hooks=[hook]))


@pytest.mark.parametrize("config", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_virtual_tokens_are_refused(plain, config):
    hook, ids = tiny.direction(plain).steer(positions="last"), torch.tensor([[0, 40, 41]])
    model = peft.get_peft_model(plain, config(task_type="CAUSAL_LM", num_virtual_tokens=4))
    with pytest.raises(ValueError, match="virtual tokens"):
        tml.capture(model, TEXTS, 1)
    with tml.hooked(plain, hook), pytest.raises(ValueError, match="virtual tokens"):
        model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=2)
