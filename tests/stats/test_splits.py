import itertools
import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

import tokmix_lens as tml
from tokmix_lens.stats.splits import clusters_of, partition, subsample
from tokmix_lens.stats.task_splits import split_task

CLASSES = np.array(["no", "yes"])
ORIGINALS = [f"{text[:-1]}, says Zoë's café." for text in tml.sentiment_examples().text[::2]]
COPIES = {
    "case and spacing": lambda text, i: text.upper().replace(" ", "\u00a0 "),
    "Unicode form": lambda text, i: unicodedata.normalize("NFD", text).replace("a", "ａ\u200b"),
    "punctuation": lambda text, i: f"“{text.replace(',', '').replace(chr(39), '’')[:-1]}!!”",
    "retweet": lambda text, i: f"RT @user{i}: {text}",
    "URL": lambda text, i: f"{text} https://t.co/x{i}",
    "prefix": lambda text, i: f"Believe me {text}",
    "suffix": lambda text, i: f"{text} Sent from my phone {i}",
    "tags": lambda text, i: f"[post {i}] {text} (page {i})",
}
PREAMBLE = "Read the next sentence with great care, think about what it says, and then give your answer. " * 3
NAMES, THINGS = ([f"{kind}{letter}" for letter in "abcdefghijklmnopqrst"] for kind in ("Ann", "cup"))
pytestmark = pytest.mark.filterwarnings("ignore:.*were joined")


@given(st.integers(0, 10**6))
def test_neither_groups_nor_repeated_texts_cross_the_split(seed):
    random = np.random.default_rng(seed)
    numbers, groups = random.integers(400, size=200), random.integers(300, size=200)
    texts = [f"Text  {n}" if i % 2 else f"text {n} " for i, n in enumerate(numbers)]
    parts = pd.Series(partition(texts, CLASSES, numbers % 2, groups, seed).parts)
    assert parts.groupby(numbers).nunique().max() == parts.groupby(groups).nunique().max() == 1
    assert (parts == "test").mean() == pytest.approx(0.2, abs=0.08)


def test_a_class_too_small_to_split_is_named():
    with pytest.raises(ValueError, match="'yes' has 2"):
        partition(list("abcdefghij"), CLASSES, np.array([0] * 8 + [1] * 2), None, 0)


@pytest.mark.parametrize("preamble", ["", PREAMBLE])
@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_near_copies_stay_with_their_original_and_are_counted(copy, preamble):
    originals, n = [preamble + text for text in ORIGINALS], len(ORIGINALS)
    texts = originals + [copy(text, i) for i, text in enumerate(originals)]
    with pytest.warns(UserWarning, match=f"{n} of {2 * n} texts were joined"):
        parts = partition(texts, CLASSES, np.tile(np.arange(n) % 2, 2), None, 0).parts
    assert parts[:n].tolist() == parts[n:].tolist()


def test_copies_are_joined_without_their_original_and_in_any_form():
    long = [f"{a} {b} {c}" for a, b, c in zip(ORIGINALS[::3], ORIGINALS[1::3], ORIGINALS[2::3], strict=True)]
    wanted = [*range(len(long))] * 2
    for first, second in [
        ([f"Look here {text} bye" for text in long], [f"So {text} and so on" for text in long]),
        ([f"<p>{text}</p>" for text in long], long),
        (long, [text.replace("says", "sasy", 1) for text in long]),
        (long, [[{"role": "user", "content": [{"type": "text", "text": f"RT {text}"}]}] for text in long]),
        (
            [[i, i + 100, i + 200, 7] for i in wanted[: len(long)]],
            [[9, i, i + 100, i + 200, 7] for i in wanted[: len(long)]],
        ),
    ]:
        assert clusters_of(first + second, None).tolist() == wanted


def test_short_sentences_that_differ_in_one_word_are_joined():
    rows = np.random.default_rng(0).integers(500, size=(100, 9))
    texts = [" ".join(f"w{word}" for word in row) for row in rows]
    for first, second in [
        ([f"Wow {text}" for text in texts], [f"Look {text}" for text in texts]),
        (texts, [text.replace(" ", " so ", 1) for text in texts]),
        (texts, [text.replace(" w", " ", 1) for text in texts]),
    ]:
        assert clusters_of(first + second, None).tolist() == [*range(100)] * 2


@pytest.mark.parametrize(
    "template",
    [
        "{} has a {}",
        "{} went to the shop on the corner and bought a {}",
        PREAMBLE + "{} has a {}. " + PREAMBLE,
    ],
)
def test_a_templated_set_is_not_joined_but_its_copies_are(template):
    texts = [template.format(*words) for words in itertools.product(NAMES, THINGS)]
    assert clusters_of(texts, None).tolist() == [*range(400)]
    assert clusters_of(texts + [f"RT {text}" for text in texts], None).tolist() == [*range(400)] * 2


@pytest.mark.parametrize(
    "text",
    [
        lambda i: f"Is this address safe? https://example.com/{i}",
        lambda i: "Are these balanced? " + f"{i:b}".replace("0", "(").replace("1", ")"),
        lambda i: "It was " + "very " * i,
        lambda i: f"{PREAMBLE} Class {i % 25} " + f"has{i % 25} its{i % 25} own{i % 25} " * 9 + f"text {i}",
    ],
)
def test_texts_that_differ_only_in_what_is_usually_noise_still_split(text):
    parts = partition([text(i) for i in range(250)], np.arange(25), np.arange(250) % 25, None, 0).parts
    assert (parts == "test").mean() == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("grouped", [False, True])
def test_without_near_repeats_a_seed_gives_scikit_learns_folds(examples, grouped):
    class_ids, groups = examples.label.factorize()[0], examples.group.factorize()[0] if grouped else None
    folds = (StratifiedGroupKFold if grouped else StratifiedKFold)(5, shuffle=True, random_state=3)
    *_, (_, test) = folds.split(class_ids, class_ids, groups)
    parts = partition(examples.text.tolist(), CLASSES, class_ids, groups, 3).parts
    assert np.flatnonzero(parts == "test").tolist() == test.tolist()


def test_a_large_set_is_split_in_proportion():
    random = np.random.default_rng(0)
    texts = [" ".join(f"w{word}" for word in row) for row in random.integers(3000, size=(8000, 6))]
    class_ids = np.tile(random.random(8000) < 0.1, 2).astype(int)
    parts, _, n_joined = partition(texts + [f"RT {text}" for text in texts], CLASSES, class_ids, None, 0)
    assert (n_joined, parts[:8000].tolist()) == (8000, parts[8000:].tolist())
    assert pd.crosstab(parts, class_ids, normalize="columns")[1].tolist() == pytest.approx(
        [0.2, 0.6, 0.2], abs=0.01
    )


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_tasks_and_subsamples_follow_the_same_rule(copy):
    n = len(ORIGINALS)
    texts = ORIGINALS + [copy(text, i) for i, text in enumerate(ORIGINALS)]
    table = pd.DataFrame({"text": texts, "label": np.tile(np.arange(n) % 2, 2), "source": [*range(n)] * 2})
    source = dict(zip(texts, table.source, strict=True))
    with pytest.warns(UserWarning, match=f"{n} of {2 * n} texts were joined"):
        plain = split_task("a", table, 100, 100, 0)
    with pytest.warns(UserWarning, match="50 training rows share"):
        shifted = split_task("a", (table[:n], table[n : n + 50]), 100, 100, 0)
    for train, test, _ in (plain, shifted):
        assert not {*train.text.map(source)} & {*test.text.map(source)}
    assert set(subsample(table, 60, 0).source.value_counts()) == {2}
