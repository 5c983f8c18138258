import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
import tokmix_lens as tml
from tiny import assert_close
from tokmix_lens.capturing.packing import Windows, index_of, open_corpus
from tokmix_lens.core.reading import Reading
from tokmix_lens.models.attach import host_of

CORPUS = tiny.corpus(12)


@pytest.fixture(scope="module")
def shared():
    return tiny.build("transformers")


@given(
    sizes=st.lists(st.integers(2, 30), min_size=1, max_size=8),
    limit=st.integers(2, 12),
    pack=st.sampled_from(["split", "join"]),
    bos=st.booleans(),
    most=st.none() | st.integers(1, 60),
)
def test_every_token_but_the_first_gets_one_row_and_none_is_at_a_first_position(
    shared, sizes, limit, pack, bos, most
):
    host, texts = host_of(shared), [[0 if bos else 5, *range(10 + i, 9 + i + n)] for i, n in enumerate(sizes)]
    reading = Reading(pool="tokens", bos=bos, max_length=limit, pack=pack, max_tokens=most)
    windows = list(Windows(host, open_corpus(host, texts, None, "utf-8", False), reading))
    wanted = [[i, p, token] for i, text in enumerate(texts) for p, token in enumerate(text) if p]
    assert index_of(windows, "tokens").to_numpy().tolist() == wanted[:most]
    assert all(len(w.ids) <= limit and w.position[0] == -1 and (w.ids[0] == 0) == bos for w in windows)
    assert (
        all(len(set(w.text)) == 1 for w in windows)
        if pack == "split"
        else all(len(w.ids) == limit for w in windows[:-1])
    )


def test_a_long_text_goes_on_in_windows_that_start_with_bos(plain, tmp_path):
    ids = tml.tokenize(plain, CORPUS[2]).ids[0].tolist()
    store = tml.capture(plain, CORPUS[2:3], 1, pool="tokens", max_length=8, to=tmp_path)
    pieces = [[0, *ids[i : i + 7]] for i in range(1, len(ids), 7)]
    assert len(pieces) > 2
    assert store.n_truncated == 0
    assert_close(store.tensor, tml.capture(plain, pieces, 1, pool="tokens").tensor)


def test_joined_texts_see_those_before_them(plain):
    joined = tml.capture(plain, tiny.TEXTS, 1, pool="tokens", pack="join")
    ids = [token for text in tiny.TEXTS for token in tml.tokenize(plain, text).ids[0].tolist()]
    whole = tml.capture(plain, [ids], 1, pool="tokens")
    assert_close(joined.tensor, whole[whole.rows.token_id != 0].tensor)
    assert joined.rows.equals(tml.capture(plain, tiny.TEXTS, 1, pool="tokens").rows)


def test_every_kind_of_corpus_gives_the_same_rows(plain, tmp_path):
    (tmp_path / "a.TXT").write_text("\ufeff" + "\r\n\r\n".join(CORPUS), newline="")
    (tmp_path / "b.jsonl").write_text("\n\n".join(json.dumps({"id": 1, "Text": text}) for text in CORPUS))
    records = [{"body": text} for text in CORPUS]
    sources = [
        (str(tmp_path / "a.TXT"), None),
        (tmp_path / "b.jsonl", None),
        (iter(CORPUS), None),
        (records, "body"),
    ]
    wanted = tml.capture(plain, CORPUS, 1, pool="tokens")
    for i, (source, field) in enumerate(sources):
        store = tml.capture(plain, source, 1, pool="tokens", text=field, to=tmp_path / str(i))
        assert_close(store.tensor, wanted.tensor)
        assert store.rows.equals(wanted.rows)


def test_hugging_face_data_sets(plain):
    datasets = pytest.importorskip("datasets")
    data, wanted = datasets.Dataset.from_dict({"text": CORPUS, "n": range(12)}), tml.capture(plain, CORPUS, 1)
    for source in (data, data.to_iterable_dataset(), data["text"]):
        assert_close(tml.capture(plain, source, 1).tensor, wanted.tensor)
    with pytest.raises(TypeError, match="has the splits 'train'"):
        tml.capture(plain, datasets.DatasetDict({"train": data}), 1)


def test_an_endless_corpus_stops_at_max_tokens_and_blank_documents_keep_their_numbers(plain, tmp_path):
    endless = (["", CORPUS[0], None][i % 3] for i in range(10**12))
    store = tml.capture(plain, endless, 1, pool="tokens", max_tokens=50, to=tmp_path)
    assert len(store) == 50
    assert set(store.rows.text % 3) == {1}


def test_a_stream_gives_the_captured_rows_and_like_repeats_a_reading(plain):
    wanted = tml.capture(plain, CORPUS, 1, pool="tokens", pack="split", max_length=9, bos=False)
    parts = list(tml.stream(plain, CORPUS, like=wanted, memory=50 * 4 * tiny.D_MODEL))
    assert len(parts) > 2
    assert_close(torch.cat([part.tensor for part in parts]), wanted.tensor)
    assert_close(tml.capture(plain, CORPUS, like=wanted, pool="tokens").tensor, wanted.tensor)
    with pytest.raises(ValueError, match="another model"):
        tml.capture(tiny.build("transformers", seed=1), CORPUS, like=wanted)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2 needs one field called 'text'"),
        ("a.jsonl", b'{"prompt": "a", "content": "b"}', "fields are 'prompt', 'content'. Name .* text="),
        ("a.json", b'[{"text": "a"}, {"text": "b"}]', "must hold one record"),
        ("a.txt", "café".encode("cp1252"), "encoding="),
        ("a.txt", b"\n\n", "texts is empty"),
        ("a.csv", b"text\na", "must be a .jsonl or a .txt"),
        ("a.txt", None, "no file"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_written(plain, tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises((ValueError, OSError), match=message):
        tml.capture(plain, str(tmp_path / name), 1, pool="tokens", to=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_file_name_is_not_captured_as_a_text(plain, tmp_path):
    (tmp_path / "a.txt").write_text("One line")
    with pytest.raises(ValueError, match="a text or a file"):
        tml.capture(plain, str(tmp_path / "a.txt"), 1)
    assert_close(tml.capture(plain, tmp_path / "a.txt", 1).tensor, tml.capture(plain, "One line", 1).tensor)
