"""Telling a model from its fine-tunes, in any dtype, host and weight processing."""

import pytest
import torch

import tiny
import tokmix_lens as tml
from brought import lora
from tokmix_lens.core.origin import Origin

HALF = [torch.bfloat16, torch.float16]


def tuned(size=0.02):
    return lora(tiny.build("transformers", "llama"), ["q_proj", "v_proj"], size)


@pytest.mark.parametrize("dtype", HALF)
def test_rounding_passes_and_a_merged_lora_does_not(host, dtype):
    model = tiny.build(host, "llama", dtype=dtype)
    tiny.direction(tiny.build("transformers", "llama")).check(model)
    with pytest.raises(ValueError, match="different weights in attention_in"):
        tiny.direction(tuned().merge_and_unload()).check(model)


@pytest.mark.parametrize("size", [0.01, 0.3])
@pytest.mark.parametrize("dtype", HALF)
def test_a_lora_is_itself_when_rounded_or_merged_and_never_its_base(dtype, size):
    own, base = tiny.direction(tuned(size)), tiny.direction(tiny.build("transformers", "llama").to(dtype))
    for model in (tuned(size).to(dtype), tuned(size).merge_and_unload().to(dtype)):
        own.check(model)
        with pytest.raises(ValueError, match="another model"):
            base.check(model)
    base.check(tuned(0).to(dtype))


def test_an_origin_without_sampled_weights_is_still_checked(plain):
    saved = tiny.direction(plain).origin.to_json()
    del saved["weight_fingerprint"]
    old = tml.Direction(torch.arange(32.0), origin=Origin.from_json(saved))
    old.check(plain.bfloat16())
    with pytest.raises(ValueError, match="another model"):
        old.check(tiny.build("transformers", seed=1))


@pytest.mark.parametrize("where", [(5, 7), (5, slice(None)), (slice(None), 7)])
def test_an_edit_through_data_in_the_middle_of_a_weight_is_noticed(where):
    wide = () if where == (5, 7) else (("n_inner", 2048),)
    model = tiny.build("transformers", changes=wide)
    before = tiny.direction(model).origin.typical_norm
    tiny.block(model, 0).mlp.c_proj.weight.data[where] += torch.tensor(9.0)
    assert tiny.direction(model).origin.typical_norm != before
