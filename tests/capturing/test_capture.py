"""Capturing and recording, held against transformers' own hidden states."""

import gc

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
import tokmix_lens as tml
from tiny import TEXTS, assert_close, assert_differs, own_generate, own_logits


def solo_states(text, site):
    ids = torch.tensor([[0, *tiny.tokenizer().encode(text)]])
    return tiny.build("transformers")(ids, output_hidden_states=True).hidden_states[site + 1][0].detach()


def centred(rows):
    return rows - rows.mean(dim=-1, keepdim=True)


@pytest.mark.parametrize("side", ["left", "right"])
def test_pitfalls_1_2_each_row_equals_its_solo_run(model, side):
    tml.attach(model, tokenizer=getattr(model, "tokenizer", None))
    getattr(model, "tokenizer", tiny.tokenizer()).padding_side = side
    states = [centred(solo_states(text, 1)) for text in TEXTS]
    wanted = {
        "last": torch.stack([rows[-1] for rows in states]),
        "mean": torch.stack([rows[1:].mean(dim=0) for rows in states]),
        "tokens": torch.cat([rows[1:] for rows in states]),
    }
    for pool, rows in wanted.items():
        assert_close(centred(tml.capture(model, TEXTS, 1, pool=pool).tensor), rows)
    assert_close(tml.logits(model, TEXTS), torch.cat([tml.logits(model, text) for text in TEXTS]))


def test_pitfall_3_a_real_pad_token_in_a_text_counts(model):
    texts = [
        "It ends<|end|> and goes on<|end|>",
        "A longer text than that one, by several more words than it has",
    ]
    found = tml.capture(model, texts, 1, pool="mean").tensor[0]
    assert_close(centred(found), centred(solo_states(texts[0], 1))[1:].mean(dim=0))


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_pitfalls_5_6_final_is_the_heads_input_and_not_the_last_block(host, architecture):
    model = tiny.build(host, architecture)
    acts = tml.capture(model, TEXTS, [-1, "final"])
    head = model.unembed if hasattr(model, "cfg") else getattr(model, "_module", model).lm_head
    assert_close(head(acts["final"].tensor[None])[0], tml.logits(model, TEXTS))
    assert_differs(acts[-1].tensor, acts["final"].tensor)


def test_pitfall_7_the_spellings_of_a_site_agree(model):
    names = [1, -2, "blocks.1.hook_resid_post", "blocks.2.hook_resid_pre", "blocks.0.hook_resid_pre"]
    acts = tml.capture(model, TEXTS[1], names)
    assert [acts[name].site for name in names] == [1, 1, 1, 1, "embed"]
    assert_close(centred(acts["blocks.2.hook_resid_pre"].tensor[0]), centred(solo_states(TEXTS[1], 1)[-1]))
    assert_close(centred(acts[names[-1]].tensor[0]), centred(solo_states(TEXTS[1], -1)[-1]))


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_pitfall_8_every_row_is_captured_and_steered_from_tensors_and_tuples(host, architecture):
    model = tiny.build(host, architecture)
    joy = tiny.direction(model)
    moved = (
        tml.capture(model, TEXTS, 1, hooks=[joy.steer(2, units="raw")]).tensor
        - tml.capture(model, TEXTS, 1).tensor
    )
    assert_close(moved, 2 * joy.unit().vector.expand(3, -1))


def test_nothing_past_the_deepest_site_runs(model):
    network, called = getattr(model, "_module", model), set()
    head = network.unembed.hook_out if hasattr(model, "cfg") else network.lm_head
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: called.add(module)):
        tml.capture(model, TEXTS, [0, 1])
        assert not called & {tiny.block(model, 2).mlp, head}
        tml.capture(model, TEXTS, "final")
        assert called & {tiny.block(model, 2).mlp, head} == {tiny.block(model, 2).mlp}
        tml.logits(model, TEXTS)
        assert head in called


def test_batches_keep_to_the_token_budget(plain, examples):
    tml.capture(plain, "warm up", 0)
    shapes = []
    plain.transformer.wte.register_forward_pre_hook(lambda module, args: shapes.append(args[0].numel()))
    tml.capture(plain, examples.text, 0, batch_tokens=200)
    assert max(shapes) <= 200
    assert sum(shapes) < 1.1 * tml.tokenize(plain, examples.text).mask.sum()


def test_any_batching_gives_the_same_rows_in_input_order(plain):
    @given(
        st.lists(st.lists(st.integers(0, 699), min_size=2, max_size=9), min_size=1, max_size=6),
        st.integers(1, 40),
    )
    def check(rows, budget):
        found = tml.capture(plain, rows, 1, pool="tokens", batch_tokens=budget)
        assert_close(
            found.tensor, torch.cat([tml.capture(plain, [row], 1, pool="tokens").tensor for row in rows])
        )
        assert found.rows.token_id.tolist() == [token for row in rows for token in row[1:]]

    check()


def test_a_column_is_read_by_position_and_dropout_is_off(plain):
    wanted = tml.capture(plain, TEXTS, 1).tensor
    plain.train()
    assert torch.equal(tml.capture(plain, pd.Series(TEXTS, index=[7, 2, 0]), 1).tensor, wanted)
    assert all(module.training for module in plain.modules())


def test_pitfall_20_no_graph_is_kept(model):
    def live_tensors():
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    with torch.enable_grad():
        with tml.record(model, 1) as seen:
            getattr(model, "_module", model)(torch.tensor([[0, 300, 301]]))
        before = live_tensors()
        acts = tml.capture(model, TEXTS[:1] * 200, 0, batch_tokens=1)
    assert not acts.tensor.requires_grad
    assert not seen.activations.tensor.requires_grad
    assert live_tensors() < before + 20


@pytest.mark.parametrize("cache", [True, False])
def test_recording_a_generation_equals_capturing_its_text(model, cache):
    with tml.record(model, [0, "final"]) as seen:
        ids = own_generate(model, torch.tensor([[0, 300, 410]]), 4, cache)
    wanted = tml.capture(model, ids[:, :-1], [0, "final"], pool="tokens")
    for site, found in seen.activations.items():
        assert_close(found.tensor, wanted[site].tensor)
        assert found.rows.generated.tolist() == [False] * 2 + [True] * 3


def test_a_recording_leaves_out_the_filler_after_a_row_has_ended(model):
    prompts = torch.tensor([[0, 300, 410], [0, 520, 333]])
    free = own_generate(model, prompts, 5)
    eos = int(free[0, 3])
    assert eos not in free[1]
    with tml.record(model, 1) as batch:
        own_generate(model, prompts, 5, eos=eos)
    with tml.record(model, 1) as solo:
        for prompt in prompts:
            own_generate(model, prompt[None], 5, eos=eos)
    assert batch[1].rows.groupby("text").size().tolist() == [2, 6]
    assert_close(batch[1].tensor, solo[1].tensor)


@pytest.mark.parametrize("pool", ["last", "mean", "tokens"])
def test_a_recording_numbers_texts_in_order_and_sees_later_edits(model, pool):
    hook = tiny.direction(model).steer(alpha=4)
    with tml.record(model, 1, pool=pool) as seen, tml.hooked(model, hook):
        own_logits(model, *tml.tokenize(model, TEXTS))
        tml.logits(model, TEXTS, batch_tokens=1)
    own_logits(model, *tml.tokenize(model, TEXTS))
    assert_close(seen.activations.tensor, tml.capture(model, TEXTS * 2, 1, pool=pool, hooks=[hook]).tensor)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ([], {}, "texts is empty"),
        (["fine", "", "  ", None, float("nan")], {}, "rows 1, 2, 3, 4 are empty or missing"),
        (["fine", 3], {}, "Row 1 must be a string"),
        (pd.DataFrame({"text": TEXTS}), {}, "is a DataFrame"),
        ([[0, 9999]], {}, "ids outside"),
        (TEXTS, {"site": 3}, "out of range: the model has 3 blocks"),
        (TEXTS, {"site": -4}, "out of range"),
        (TEXTS, {"site": "blocks.1.hook_resid_mid"}, "not a residual-stream site"),
        (TEXTS, {"site": True}, "not a residual-stream site"),
        (TEXTS, {"site": []}, "list of sites is empty"),
        (TEXTS, {"pool": "max"}, "pool must be one of"),
        (TEXTS, {"pool": "mean", "bos": False}, "row 0 has no other"),
        (TEXTS, {"max_length": 5000}, "context holds 128"),
    ],
)
def test_bad_input(plain, texts, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tml.capture(plain, texts, **{"site": 1} | options)


def test_pitfall_19_rows_that_are_not_finite_are_named(model):
    def overflow(block, args, output):
        (output[0] if isinstance(output, tuple) else output)[1] = torch.inf

    tml.capture(model, [[0, 5]], 1)
    tiny.block(model, 0).register_forward_hook(overflow)
    with pytest.raises(ValueError, match=r"site 1 must be finite.*\(rows 1\)"):
        tml.capture(model, [[0, 5], [0, 699], [0, 6]], 1)


@pytest.mark.parametrize("pool", ["last", "tokens"])
def test_a_batch_that_runs_out_of_memory_is_halved(model, pool):
    texts, hooks, sizes = tiny.corpus(20), [tiny.direction(model, 0).steer(4, positions="last")], []
    wanted = tml.capture(model, texts, [0, 2], pool=pool, hooks=hooks)

    def limited(block, args, output):
        sizes.append((output[0] if isinstance(output, tuple) else output).shape[:2].numel())
        if sizes[-1] > most:
            raise torch.OutOfMemoryError

    tiny.block(model, 1).register_forward_hook(limited)
    most = 120
    for site, rows in tml.capture(model, texts, [0, 2], pool=pool, hooks=hooks).items():
        tiny.assert_close(rows.tensor, wanted[site].tensor)
    assert 0 < sum(size > most for size in sizes) <= 3
    most = 5
    with pytest.raises(MemoryError, match="single text"):
        tml.capture(model, texts, 2)
