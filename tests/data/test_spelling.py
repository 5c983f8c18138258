"""Spaces, accents, column names and encodings mean the same in every reader."""

import csv
import unicodedata

import numpy as np
import pandas as pd
import pytest

import tokmix_lens as tml
from tokmix_lens.data.labels import as_column, number_labels

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NFC, NFD = (unicodedata.normalize(form, "fâché") for form in ("NFC", "NFD"))
TEXTS = ["The bus stops at ", " and then", 'He said "go" ', "one\nand two "]
SAVINGS = {
    "csv": lambda table, path: table.to_csv(path, index=False, quoting=csv.QUOTE_ALL),
    "tsv": lambda table, path: table.to_csv(path, index=False, quoting=csv.QUOTE_ALL, sep="\t"),
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "parquet": lambda table, path: table.to_parquet(path),
    "xlsx": lambda table, path: table.to_excel(path, index=False),
}


@pytest.mark.parametrize("suffix", SAVINGS)
def test_every_format_keeps_spaces_joins_spellings_and_finds_groups(tmp_path, suffix):
    if suffix == "xlsx":
        pytest.importorskip("openpyxl")
    table = pd.DataFrame({"text": TEXTS, "label": [NFC, NFD, "calm", "calm"], "Group ID": [NFC, NFD] * 2})
    SAVINGS[suffix](table, tmp_path / f"a.{suffix}")
    wanted = {"text": TEXTS, "label": [NFC, NFC, "calm", "calm"], "group": [NFC] * 4}
    assert tml.read_labelled(tmp_path / f"a.{suffix}").to_dict("list") == wanted


def test_a_file_for_each_text_loses_only_its_line_end(tmp_path):
    for label, text in zip((NFD, "calm"), TEXTS, strict=False):
        (tmp_path / label).mkdir()
        (tmp_path / label / "a.txt").write_text(f"{text}\n")
    assert tml.read_labelled(tmp_path).to_dict("list") == {"text": TEXTS[1::-1], "label": ["calm", NFC]}


def test_space_outside_quotes_is_layout_and_its_loss_is_reported(tmp_path):
    (tmp_path / "a.csv").write_text('label, text\nyes, "a ""b"" "\n"no",c \nno,d\n')
    with pytest.warns(UserWarning, match="lines 3 have space around a text and no quotes"):
        assert tml.read_labelled(tmp_path / "a.csv").text.tolist() == ['a "b" ', "c", "d"]


def test_pairs_keep_their_spaces_and_a_concept_has_one_spelling(tmp_path):
    table = pd.DataFrame({"concept": [NFC, NFD] * 2, "source": list("abcd"), "target": TEXTS})
    SAVINGS["csv"](table, tmp_path / "a.csv")
    for source in (table, tmp_path / "a.csv"):
        assert tml.read_pairs(source).to_dict("list") == table.assign(concept=NFC).to_dict("list")


def test_labels_groups_and_rated_words_that_are_passed_directly_have_one_spelling():
    classes, numbers = number_labels([NFC, NFD, "calm"], 3)
    assert (classes.tolist(), numbers.tolist()) == (["calm", NFC], [1, 1, 0])
    assert as_column([NFD, NFD], 2, "groups").tolist() == [NFD, NFD]
    words = [f"{NFD}{i}" for i in range(20)]
    ratings = {f"{NFC}{i}": i for i in range(20)}
    assert tml.Brain(words, ratings, np.ones((20, 3))).ratings.tolist() == list(range(20))


def test_a_group_column_is_used_or_named():
    table = pd.DataFrame({"text": ["a", "b"], "label": ["x", "y"]})
    for name in ("group_id", "Groups", "GroupID"):
        assert tml.read_labelled(table.assign(**{name: 7})).group.tolist() == [7, 7]
    for name in ("pair_id", "prompt_group"):
        with pytest.warns(UserWarning, match=f"pass group='{name}'"):
            assert "group" not in tml.read_labelled(table.assign(**{name: 7}))
    assert "group" not in tml.read_labelled(table.rename(columns={"label": "groups"}), label="groups")


def test_utf_16_is_refused_until_it_is_named(plain, tmp_path):
    def readers(**options):
        yield lambda: tml.capture(plain, tmp_path / "a.txt", 1, pool="tokens", **options)
        yield lambda: tml.capture(plain, tmp_path / "a.jsonl", 1, **options)
        yield lambda: tml.read_labelled(tmp_path / "a.jsonl", **options)
        yield lambda: tml.read_labelled(tmp_path / "a.csv", columns=["text", "label"], **options)
        yield lambda: tml.read_labelled(tmp_path / "classes", **options)
        yield lambda: tml.read_pairs(tmp_path / "pairs", **options)

    files = {"a.txt": "A day\n", "a.jsonl": '{"text": "a", "label": 1}', "a.csv": "a,x\nb,y"}
    files |= {"classes/x/a.txt": "a", "classes/y/b.txt": "b", "pairs/up.txt": "a\tA\nb\tB\nc\tC\nd\tD"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content, encoding="utf-16-le")
    for guessing, told in zip(readers(), readers(encoding="utf-16-le"), strict=True):
        with pytest.raises(ValueError, match=r"NUL.*encoding="):
            guessing()
        assert len(told())


def test_arrays_that_are_cut_short_are_named(tmp_path):
    np.savez(tmp_path / "a.npz", voxels=np.ones((20, 3)))
    (tmp_path / "a.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:-30])
    with pytest.raises(ValueError, match=r"a\.npz can't be read"):
        tml.read_brain(tmp_path / "a.npz")
