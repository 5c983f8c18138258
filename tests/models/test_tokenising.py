"""Tokenising: BOS, chat templates and truncation."""

import copy

import pytest

import tiny
import tokmix_lens as tml

LONG = "The food was very good, and so was the wine. " * 30
ENDING = "<|stop|>\n<|start|>assistant\n"


def ids_of(model, text, **options):
    return tml.tokenize(model, [text], **options).ids[0].tolist()


def test_pitfall_4_every_host_gives_the_same_ids_with_one_bos(model):
    words, messages = tiny.tokenizer(), [{"role": "user", "content": "Hello there"}]
    raw = words.encode("Hello there")
    for text in ("Hello there", "<|end|>Hello there", "<|end|><|end|>Hello there"):
        assert ids_of(model, text) == [0, *raw]
    assert ids_of(model, "Hello there", bos=False) == raw

    rendered = words.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    for text, chat in ((messages, False), ("Hello there", True), (rendered, False), (rendered, True)):
        assert ids_of(model, text, chat=chat) == words.encode(rendered)
    assert tml.tokenize(model, messages).ids.tolist() == [words.encode(rendered)]


def test_a_tokenizer_without_bos_or_template(plain):
    words = copy.deepcopy(tiny.tokenizer())
    words.bos_token = words.chat_template = None
    tml.attach(plain, tokenizer=words)
    assert ids_of(plain, "Hello")[0] == words.eos_token_id
    with pytest.raises(ValueError, match="no chat template"):
        ids_of(plain, "Hello", chat=True)


def test_long_texts_are_cut_and_counted(plain):
    with pytest.warns(UserWarning, match="2 of 3 texts were truncated to 128 tokens, and lost their end"):
        acts = tml.capture(plain, [LONG, "short", LONG], 0, pool="tokens", pack="cut")
    assert acts.n_truncated == 2
    assert acts.rows.query("text == 0").token_id.tolist() == tiny.tokenizer().encode(LONG)[:127]


@pytest.mark.parametrize(
    ("text", "chat", "turns"),
    [
        (LONG, True, 2),
        ("語" * 200, True, 2),
        (f"<|start|>user\n{LONG}{ENDING}", False, 2),
        ([{"role": role, "content": LONG} for role in ("user", "assistant", "user")], False, 4),
    ],
    ids=["string", "multi-byte", "rendered", "turns"],
)
def test_truncation_keeps_the_chat_template(plain, text, chat, turns):
    with pytest.warns(UserWarning, match="1 of 1"):
        ids = ids_of(plain, text, chat=chat, max_length=60)
    cut = tiny.tokenizer().decode(ids)
    assert 55 <= len(ids) <= 60
    assert cut.startswith("<|start|>user\n")
    assert cut.endswith(ENDING)
    assert cut.count("<|start|>") == turns
    assert "\ufffd" not in cut


def test_a_limit_that_leaves_no_room_is_refused(plain):
    with pytest.raises(ValueError, match="leaves no room"):
        ids_of(plain, LONG, chat=True, max_length=6)


def test_a_rendered_chat_that_ends_with_the_reply_keeps_every_turn(plain):
    with pytest.warns(UserWarning, match="1 of 1"):
        ids = ids_of(plain, f"<|start|>user\n{LONG}{ENDING}Yes<|stop|>\n", max_length=40)
    assert len(ids) == 40
    assert tiny.tokenizer().decode(ids).endswith(f"{ENDING}Yes<|stop|>\n")


@pytest.mark.parametrize("side", ["left", "right"])
def test_pitfall_1_padded_ids_need_their_mask(model, side):
    texts = ["<|end|>" + text for text in tiny.TEXTS]
    padded = tiny.tokenizer()(texts, padding=True, padding_side=side, return_tensors="pt")
    tiny.assert_close(tml.logits(model, padded), tml.logits(model, tiny.TEXTS))
    with pytest.raises(ValueError, match="Rows 0, 2 of these ids look padded"):
        tml.logits(model, padded.input_ids)
