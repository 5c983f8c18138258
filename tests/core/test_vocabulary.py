import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

import tiny
from tokmix_lens.core.vocabulary import Vocabulary, readable


def test_pitfall_27_every_token_has_its_own_readable_label():
    words = tiny.tokenizer()
    table = Vocabulary.of(words).table(range(len(words)))
    assert table.token.is_unique
    assert all(label.isprintable() and "\ufffd" not in label for label in table.token)
    assert {" a", "a", r"\n", r"\xe8", "\\\\", "<|end|>"} <= set(table.token)
    text = "語 🙂\n<b> a"
    assert b"".join(table["bytes"][words.encode(text)]) == text.encode()


def test_pitfall_27_sentencepiece_bytes_and_html():
    table = Vocabulary({0: "▁a", 1: "<0x0A>", 2: "<0xE8>", 3: "語", 4: "🙂", 5: "<b>"}).table(range(6))
    assert table.token.tolist() == [" a", r"\n", r"\xe8", "語", "🙂", "<b>"]
    assert "<b>" not in pd.DataFrame._repr_html_(table)


@given(st.binary(max_size=4), st.binary(max_size=4))
def test_different_bytes_get_different_labels(a, b):
    assert (readable(a) == readable(b)) == (a == b)
    assert readable("\x85".encode()) != readable(b"\x85") != readable(rb"\x85")
