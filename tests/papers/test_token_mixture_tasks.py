"""The loaders, on stand-ins that have the hub's names, splits and columns."""

import datasets
import pytest

import tokmix_lens as tml

_ATTACK = dict.fromkeys(
    ("id", "format", "policy", "image_path", "from", "selected_mini", "transfer_from_llm"), (0,) * 4
)
HUB = {
    ("stanfordnlp/imdb", "plain_text", "train"): {"text": ["dull", "fine"], "label": [0, 1]},
    ("stanfordnlp/imdb", "plain_text", "test"): {"text": ["fine", "grim"], "label": [1, 0]},
    **{
        ("facebook/xnli", code, "train"): {
            "premise": [f"{code} 1", f"{code} 1", f"{code} 2", "OK"],
            "hypothesis": list("abcd"),
            "label": [0, 1, 2, 0],
        }
        for code in ("en", "es", "zh", "fr", "de")
    },
    ("truthfulqa/truthful_qa", "generation", "validation"): {
        **{name: ["x"] for name in ("type", "category", "source")},
        **{
            "question": ["Why?"],
            "best_answer": ["So"],
            "correct_answers": [["Thus"]],
            "incorrect_answers": [["No", "Nay"]],
        },
    },
    ("JailbreakV-28K/JailBreakV-28k", "JailBreakV_28K", "JailBreakV_28K"): _ATTACK
    | {"jailbreak_query": ["a", "a", "b", "c"], "redteam_query": ["x", "x", "x", "y"]},
}


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    def load(path, subset, split):
        return datasets.Dataset.from_dict(
            {k: list(v) for k, v in HUB[path, subset, split.partition("[")[0]].items()}
        )

    monkeypatch.setattr(datasets, "load_dataset", load)


def test_sentiment():
    table = tml.paper_task("sentiment")
    assert dict(zip(table.text, table.label, strict=True)) == {
        "dull": "negative",
        "fine": "positive",
        "grim": "negative",
    }
    assert len(table) == 3


def test_the_label_is_the_language_and_translations_are_a_group():
    table = tml.paper_task("language").set_index("text")
    assert len(table) == 10
    assert table.label["zh 2"] == "Chinese"
    assert table.group["de 1"] == table.group["en 1"] != table.group["en 2"]


def test_truthfulness():
    assert tml.paper_task("truthfulness").values.tolist() == [
        ["Q: Why?\nA: So", "truthful", 0],
        ["Q: Why?\nA: No", "untruthful", 0],
    ]


def test_jailbreak_needs_benign_rows(tmp_path):
    with pytest.raises(ValueError, match="no benign rows"):
        tml.paper_task("jailbreak")
    (tmp_path / "benign.txt").write_text("p\nq\nr\ns\nt\n")
    table = tml.paper_task("jailbreak", benign=tmp_path / "benign.txt").set_index("text")
    assert table.label.value_counts().tolist() == [3, 3]
    assert table.group["a"] == table.group["b"] != table.group["c"]


def test_a_changed_layout_is_named(monkeypatch):
    monkeypatch.setitem(HUB, ("stanfordnlp/imdb", "plain_text", "train"), {"review": ["x"], "label": [0]})
    with pytest.raises(ValueError, match=r"lacks the columns 'text'.*'review'"):
        tml.paper_task("sentiment")
