import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokmix_lens as tml
from tokmix_lens.stats.task_splits import split_task

PAIRS = pd.DataFrame(
    {
        "concept": "male->female",
        "source": ["king", "null", "he", "a man"],
        "target": ["queen", "NA", "she", "a woman"],
    }
)


def test_the_shipped_pairs():
    pairs = tml.read_pairs()
    assert pairs.concept.value_counts().tolist() == [50] * 23
    assert not pairs.melt("concept").duplicated(["concept", "value"]).any()


def test_pairs_from_a_file_a_folder_or_a_table(tmp_path):
    (tmp_path / "word_pairs").mkdir()
    lines = [f"{row.source}\t{row.target}" for row in PAIRS.itertuples()]
    (tmp_path / "word_pairs" / "[male - female].txt").write_text(
        "\r\n\r\n".join(lines).replace("king\t", "king ")
    )
    (tmp_path / "pairs.csv").write_text(
        "My pairs\n\n" + PAIRS.rename(columns=str.upper).to_csv(sep=";", index=False)
    )
    for source in (
        tmp_path,
        tmp_path / "word_pairs",
        tmp_path / "pairs.csv",
        PAIRS.rename(columns=str.title),
    ):
        assert tml.read_pairs(source).to_numpy().tolist() == PAIRS.to_numpy().tolist()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("pairs.csv", "concept,source\na,b", "needs a header with .* a target column"),
        ("pairs.csv", "concept,source,target\na,b,", "every row needs a target"),
        ("pairs.csv", "concept,source,target\n" + "a,b,c\n" * 5, "4 different pairs"),
        ("a.txt", "one two\nthree four five", "line 2: found 3 fields"),
    ],
)
def test_bad_pairs(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        tml.read_pairs(tmp_path if name.endswith("txt") else tmp_path / name)


@pytest.mark.filterwarnings("ignore:.*repeat a text")
@given(seed=st.integers(0, 999), grouped=st.booleans())
def test_no_text_or_group_is_on_both_sides(seed, grouped):
    table = pd.DataFrame(
        {"text": [f"t{i % 90}" + " " * (i > 99) for i in range(150)], "label": [i % 2 for i in range(150)]}
    )
    table = table.assign(group=table.index % 90 // 6) if grouped else table
    table.loc[90, "label"] = 1
    train, test, _ = split_task("task", table, 30, 1000, seed)
    assert train.label.value_counts().tolist() == [15, 15]
    assert not {*train.text.str.strip()} & {*test.text.str.strip()}
    assert "t0" not in {*train.text, *test.text}
    assert not grouped or not {*table.group[train.index]} & {*table.group[test.index]}


def test_tasks_that_cannot_be_scored_say_why():
    table = pd.DataFrame({"text": [f"t{i}" for i in range(30)], "label": [0, 1] * 15})
    with pytest.warns(UserWarning, match="30 of 60 rows repeat a text"):
        split_task("a", pd.concat([table, table]), 9, 9, 0)
    grouped = table.assign(group=[*range(20), *range(10)])
    with pytest.warns(UserWarning, match="10 training rows share a group"):
        assert split_task("a", (grouped[:20], grouped[20:]), 99, 99, 0).train.index.min() == 10
    for task, message in [
        (table.assign(label=[0, 1, 2] * 10), "must have two classes"),
        (table[:9], "needs 4 texts of each class"),
        ((table, table.replace({"label": {0: 7}})), "trained on the labels '0', '1' and tested on '1', '7'"),
        (table[["text"]], "with text and label"),
    ]:
        with pytest.raises(ValueError, match=message):
            split_task("a", task, 99, 99, 0)


def test_the_sae_probes_tasks_split_without_leaks():
    try:
        tasks = tml.sae_probes_tasks()
    except FileNotFoundError:
        pytest.skip("sae-probes is not installed")
    shifted = [name for name, task in tasks.items() if isinstance(task, tuple)]
    assert (len(tasks), len(shifted)) == (121, 8)
    splits = {name: split_task(name, tasks[name], 256, 256, 0) for name in {*shifted, *list(tasks)[::12]}}
    assert sum(split.shifted for split in splits.values()) == 8
    assert not any({*train.text} & {*test.text} for train, test, _ in splits.values())
    assert [set(side.label) for side in tasks["90_glue_qnli, shifted"]] == [{"0", "1"}] * 2
