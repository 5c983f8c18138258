"""Models that carry a state from token to token, in place of a KV cache or beside one."""

import pytest
import torch
import transformers

import tiny
import tokmix_lens as tml

TEXTS = ["A dull film", "The food was very good", "I"]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": tiny.N_TOKENS, "eos_token_id": None}
KINDS = {
    "mamba": ({"state_size": 4}, {}),
    "rwkv": ({}, {"blocks": "rwkv.blocks", "final_norm": "rwkv.ln_out"}),
    "jamba": (
        {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False}
        | {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 32},
        {"blocks": "model.layers", "final_norm": "model.final_layernorm"},
    ),
}


def build(kind):
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS[kind][0])
    model = tiny.randomise(transformers.AutoModelForCausalLM.from_config(config))
    return tml.attach(model, tokenizer=tiny.tokenizer(), **KINDS[kind][1])


def own_texts(model, cache):
    rows = [tml.tokenize(model, text).ids for text in TEXTS]
    new = [tiny.own_generate(model, ids, 4, cache)[0, ids.shape[1] :].tolist() for ids in rows]
    return [tiny.tokenizer().decode(ids[: [*ids, 0].index(0)]) for ids in new]


@pytest.mark.parametrize("kind", KINDS)
def test_generate_writes_the_models_own_text_and_positions_hold_in_its_own(kind):
    model = build(kind)
    plain = own_texts(model, cache=True)
    assert tml.generate(model, TEXTS, max_new_tokens=4) == plain
    for positions in ("last", "generated"):
        with model.add_hook(tiny.direction(model, 0).steer(-16, positions=positions)):
            wanted = own_texts(model, cache=False)
            assert own_texts(model, cache=True) == wanted != plain
            assert tml.generate(model, TEXTS, max_new_tokens=4) == wanted


def test_a_bridge_keeps_the_state_too(tmp_path):
    plain = build("mamba")
    plain.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    model = tml.load_model(tmp_path, device="cpu")
    hook = tiny.direction(plain, 0).steer(-16, positions="last")
    with tml.hooked(plain, hook), tml.hooked(model, hook):
        assert (
            tml.generate(model, TEXTS, max_new_tokens=4) == own_texts(plain, True) == own_texts(model, True)
        )


def test_a_padded_batch_and_a_loop_of_ones_own_are_recorded_in_place():
    model = build("mamba")
    ids, mask = tml.tokenize(model, TEXTS)
    with tml.record(model, 0, include_first=True) as generated:
        model.generate(ids, attention_mask=mask, max_new_tokens=3, do_sample=False, pad_token_id=0)
    with tml.record(model, 0, include_first=True) as looped, torch.no_grad():
        state = model(ids, attention_mask=mask, use_cache=True).cache_params
        for _ in range(2):
            model(ids[:, -1:], cache_params=state, use_cache=True)
    wanted = [[i, p, p >= n] for i, n in enumerate(mask.sum(1).tolist()) for p in range(n + 2)]
    assert generated.activations.rows.values.tolist() == looped.activations.rows.values.tolist() == wanted
