"""Our decoding loop, and models in other dtypes and places."""

import collections

import pytest
import torch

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


@pytest.mark.parametrize("host", ["transformers", "nnsight"])
def test_pitfall_18_a_model_that_is_spread_and_offloaded(host, tmp_path, examples):
    resident = tiny.build("transformers", "llama")
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.1"), "cpu")
    places |= dict.fromkeys(("model.layers.0", "model.layers.2", "model.norm", "lm_head"), "disk")
    offloaded = tml.load_model(
        tiny.checkpoint("llama"), host=host, device_map=places, offload_folder=tmp_path
    )
    assert getattr(offloaded, "_module", offloaded).lm_head.weight.is_meta
    hooks = [tiny.direction(resident).ablate()]
    assert_close(log_probs(offloaded, hooks=hooks), log_probs(resident, hooks=hooks))
    assert tml.generate(offloaded, TEXTS, hooks=hooks, max_new_tokens=3) == tml.generate(
        resident, TEXTS, hooks=hooks, max_new_tokens=3
    )
    found, wanted = (
        tml.find_mixture(m, examples.text[:60], examples.label[:60], k=3) for m in (offloaded, resident)
    )
    assert found.token_ids_.tolist() == wanted.token_ids_.tolist()
    found, wanted = (
        tml.activation_patching(m, [[0, 5, 6]], [[0, 7, 6]], (8, 9)).patched for m in (offloaded, resident)
    )
    assert found.tolist() == pytest.approx(wanted.tolist(), abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_measurements_on_a_half_precision_model_are_near_those_in_float32(host, plain, dtype):
    def figures(model):
        patched = tml.activation_patching(model, [[0, 5, 6]], [[0, 7, 6]], (8, 9), sites=[0]).patched.tolist()
        explained = tml.decompose(tiny.direction(plain), tml.unembedding(model), 3).explained
        return [*patched, explained, tml.kl(model, tiny.direction(plain).steer(8), TEXTS)]

    assert figures(tiny.build(host, dtype=dtype)) == pytest.approx(figures(plain), abs=0.05)


def test_pitfall_19_large_half_precision_values():
    joy = tml.Direction(torch.ones(32), site=0)
    stream = torch.full((1, 2, 32), 300.0)
    assert joy.ablate(include_first=True)(stream.half() * 100).abs().max() < 1
    with pytest.warns(UserWarning, match="rounds away in torch.bfloat16"):
        joy.steer(alpha=2, units="raw")(stream.bfloat16())
