"""What each pooling and each function reads of a text that is longer than a window."""

import shutil
import tracemalloc

import pytest
import torch

import tiny
import tokmix_lens as tml
from tiny import assert_close, assert_differs
from tokmix_lens.capturing import packing
from tokmix_lens.capturing.capture import reading_like
from tokmix_lens.core.reading import Reading
from tokmix_lens.models.attach import host_of

pytestmark = pytest.mark.filterwarnings("ignore:.*were truncated")
LONG = "The food was very good, and so was the wine. " * 30
TEXTS = [LONG + "I loved it", "A dull film", LONG + "I hated it all"]


def ends(limit):
    return [[0, *tiny.tokenizer().encode(text)[1 - limit :]] for text in TEXTS]


def test_the_last_token_is_the_texts_own_on_every_host(model):
    with pytest.warns(UserWarning, match="2 of 3 texts were truncated to 16 tokens, and lost their start"):
        acts = tml.capture(model, TEXTS, 1, max_length=16)
    assert_close(acts.tensor, tml.capture(model, ends(16), 1).tensor)
    assert_differs(acts.tensor[0], acts.tensor[2])
    cut = tml.capture(model, TEXTS, 1, max_length=16, pack="cut").tensor
    assert_close(cut[0], cut[2])

    assert tml.tokenize(model, TEXTS, max_length=16).ids[0].tolist() == ends(16)[0]
    assert_close(tml.logits(model, TEXTS, max_length=16), tml.logits(model, ends(16)))
    wanted = tml.generate(model, ends(tiny.N_CTX - 2), max_new_tokens=3)
    assert tml.generate(model, TEXTS, max_new_tokens=3) == wanted


def test_ids_keep_their_end_and_a_bos_only_if_they_have_one(plain):
    kept = tml.tokenize(plain, [[0, *range(10, 20)], [*range(10, 20)]], max_length=3).ids
    assert kept.tolist() == [[0, 18, 19], [17, 18, 19]]


def test_prompts_are_not_cut_to_scraps_for_a_long_continuation(plain):
    with pytest.raises(ValueError, match="Lower max_new_tokens"):
        tml.generate(plain, TEXTS, max_new_tokens=tiny.N_CTX - 3)


def test_every_token_has_a_row_and_counts_in_the_mean_in_memory_and_on_disk(model, tmp_path):
    tokens = tml.capture(model, TEXTS, 1, pool="tokens", max_length=64)
    assert tokens.rows.token_id.tolist() == [i for text in TEXTS for i in tiny.tokenizer().encode(text)]
    means = torch.stack([tokens[tokens.rows.text == i].tensor.mean(dim=0) for i in range(3)])
    assert_close(tml.capture(model, TEXTS, 1, pool="mean", max_length=64).tensor, means)
    for pool, wanted in (("tokens", tokens.tensor), ("mean", means)):
        store = tml.capture(model, TEXTS, 1, pool=pool, max_length=64, to=tmp_path / pool, shard_tokens=100)
        assert_close(store.tensor, wanted)
        assert store.rows.text.unique().tolist() == [0, 1, 2]


@pytest.mark.parametrize("pool", ["last", "mean"])
def test_a_store_goes_on_under_another_packing_only_where_both_read_the_same(plain, tmp_path, pool):
    texts, options = [*tiny.TEXTS, *TEXTS], {"pool": pool, "max_length": 32, "shard_tokens": 1}
    tml.capture(plain, texts, 1, pack="cut", to=tmp_path / "long", **options)
    with pytest.raises(FileExistsError, match="pass pack='cut' to go on"):
        tml.capture(plain, texts, 1, to=tmp_path / "long", **options)
    shutil.rmtree(tmp_path / "long")
    short = tml.capture(plain, tiny.TEXTS, 1, pack="cut", to=tmp_path / "short", **options).tensor
    assert torch.equal(tml.capture(plain, tiny.TEXTS, 1, to=tmp_path / "short", **options).tensor, short)


def test_a_long_texts_own_activations_patch_it_to_no_effect(plain):
    joy = tiny.direction(plain)
    for source in (tml.capture(plain, TEXTS, 1), tml.capture(plain, TEXTS, 1, pool="tokens", pack="end")):
        assert_close(tml.logits(plain, TEXTS, hooks=[joy.patch(source)]), tml.logits(plain, TEXTS))
    with pytest.raises(ValueError, match="split into windows of 16 tokens"):
        joy.patch(tml.capture(plain, TEXTS, 1, pool="tokens", max_length=16))


@pytest.mark.filterwarnings("error")
def test_the_ids_as_read_follow_the_options_of_capture(plain):
    host, whole = host_of(plain), [(0, *tiny.tokenizer().encode(text)) for text in TEXTS]
    assert packing.ids_as_read(host, TEXTS, Reading(max_length=9)) == list(map(tuple, ends(9)))
    assert packing.ids_as_read(host, TEXTS, Reading(max_length=9, pack="cut")) == [row[:9] for row in whole]
    assert packing.ids_as_read(host, TEXTS, Reading(max_length=9, pool="mean")) == whole
    like = tml.capture(plain, tiny.TEXTS, 1, bos=False, max_length=30)
    assert packing.ids_as_read(host, TEXTS, reading_like(host, like)) == [row[1:][-30:] for row in whole]


@pytest.mark.parametrize("pack", ["split", "join"])
def test_one_long_document_takes_memory_in_proportion(plain, pack):
    host, n = host_of(plain), 20_000
    corpus = packing.open_corpus(host, [[0, *[7] * n]], None, "utf-8", False)
    tracemalloc.start()
    kept = list(packing.Windows(host, corpus, Reading(pool="tokens", max_length=64, pack=pack)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(packing.index_of(kept, "tokens")) == n
    assert peak < 200 * n


def test_a_stream_obeys_only_the_hooks_that_it_is_given(model):
    joy = tiny.direction(model)
    clean = tml.capture(model, tiny.TEXTS, 1, pool="tokens").tensor
    steered = tml.capture(model, tiny.TEXTS, 1, pool="tokens", hooks=[joy.steer(4)]).tensor
    assert_differs(clean, steered)
    live, given = tml.stream(model, tiny.TEXTS, 1), tml.stream(model, tiny.TEXTS, 1, hooks=[joy.steer(4)])
    model.add_hook(tiny.direction(model, seed=1).steer(8))
    assert_close(next(iter(live)).tensor, clean)
    assert_close(next(iter(given)).tensor, steered)
    assert [len(each.origin.data["hooks"]) for each in (live, given)] == [0, 1]


def test_a_streams_pieces_are_told_apart_without_running_them(plain):
    def keys(texts):
        return [part.key for part in tml.stream(plain, texts, 1).pending()]

    assert keys(tiny.TEXTS) == keys(tiny.TEXTS) != keys(tiny.TEXTS[::-1])
    assert tml.stream(plain, tiny.TEXTS, 1, max_tokens=5).origin.data["max_tokens"] == 5
