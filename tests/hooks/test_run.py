"""Our decoding loop, and models in other dtypes and places."""

import collections

import pytest
import torch
import transformers

import tiny
import tokmix_lens as tml
from tiny import TEXTS, assert_close, assert_differs, log_probs


def test_sampling_is_seeded_and_independent_of_batching(model, plain):
    options = {"temperature": 1.0, "top_k": 20, "max_new_tokens": 8}
    wanted = tml.generate(plain, TEXTS, **options)
    assert tml.generate(model, TEXTS, batch_tokens=1, **options) == wanted
    assert tml.generate(model, TEXTS, seed=1, **options) != wanted


@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"top_p": 0.6}])
def test_samples_follow_the_models_distribution(plain, options):
    chances = (tml.logits(plain, TEXTS[2])[0] / 0.3).softmax(dim=0).sort(descending=True)
    kept = options.get("top_k", int((chances.values.cumsum(0) < options.get("top_p", 2)).sum()) + 1)
    drawn = collections.Counter(
        tml.generate(plain, TEXTS[2:] * 3000, max_new_tokens=1, temperature=0.3, **options)
    )
    wanted = collections.Counter()
    for token, chance in zip(chances.indices[:kept], chances.values[:kept], strict=True):
        wanted[tiny.tokenizer().decode(token)] += float(chance / chances.values[:kept].sum())
    for text, share in wanted.most_common(3):
        assert drawn[text] / 3000 == pytest.approx(share, abs=0.03)
    assert len(drawn) <= kept


def test_each_row_stops_at_its_own_eos(plain):
    free = tiny.own_generate(plain, tml.tokenize(plain, TEXTS[2]).ids, 1)
    plain.generation_config.eos_token_id = [0, int(free[0, -1])]
    found = tml.generate(plain, TEXTS)
    assert found == [tml.generate(plain, text)[0] for text in TEXTS]
    assert found[2] == ""
    assert any(found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": 500}, "don't fit"),
        ({"max_new_tokens": 0}, "at least 1"),
        ({"top_k": 5}, "temperature is 0"),
        ({"temperature": -1}, "temperature >= 0"),
    ],
)
def test_bad_settings(plain, options, message):
    with pytest.raises(ValueError, match=message):
        tml.generate(plain, TEXTS, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_pitfall_18_a_float32_direction_steers_a_half_precision_model(host, plain, dtype):
    model, joy = tiny.build(host, dtype=dtype), tiny.direction(plain)
    hooks = [joy.steer(alpha=8), joy.ablate(positions="last")]
    dtypes = []
    tiny.block(model, 2).register_forward_pre_hook(lambda module, args: dtypes.append(args[0].dtype))
    assert_close(log_probs(model, hooks=hooks), log_probs(plain, hooks=hooks), 0.1)
    assert_differs(log_probs(plain, hooks=hooks), log_probs(plain), 0.3)
    assert set(dtypes) == {dtype}
    assert tml.capture(model, TEXTS, 1).tensor.dtype == torch.float32


def test_pitfall_18_an_offloaded_model(tmp_path):
    resident = tiny.build("transformers", "llama")
    places = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu"}
    places |= dict.fromkeys(("model.layers", "model.norm", "lm_head"), "disk")
    offloaded = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.checkpoint("llama"), device_map=places, offload_folder=tmp_path
    )
    assert offloaded.lm_head.weight.is_meta
    hooks = [tiny.direction(resident).ablate()]
    assert_close(log_probs(offloaded, hooks=hooks), log_probs(resident, hooks=hooks))
    assert_close(tml.unembedding(offloaded).atoms, tml.unembedding(resident).atoms)


def test_pitfall_19_large_half_precision_values():
    joy = tml.Direction(torch.ones(32), site=0)
    stream = torch.full((1, 2, 32), 300.0)
    assert joy.ablate(include_first=True)(stream.half() * 100).abs().max() < 1
    with pytest.warns(UserWarning, match="rounds away in torch.bfloat16"):
        joy.steer(alpha=2, units="raw")(stream.bfloat16())
