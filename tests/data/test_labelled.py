"""Files as people save them."""

import pytest

import tokmix_lens as tml

WANTED = {"text": ['Good, "very" good', "NA", "two\nlines"], "label": ["yes", "null", "01"]}
CLEAN = 'text,label\n"Good, ""very"" good",yes\nNA,null\n"two\nlines",01\n'


def read(tmp_path, content, **options):
    path = tmp_path / "data.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return tml.read_labelled(path, **options).to_dict("list")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("text,label", " Sentence , LABEL "),
        "My reviews, 2026\n\n" + CLEAN.replace("NA,", "\n,\nNA,") + ",\n",
        'text;label\n"Good, ""very"" good";yes\nNA;null\n"two\nlines";01',
        'label\ttext\nyes\t"Good, ""very"" good"\nnull\tNA\n01\t"two\nlines"\n',
        ',text,label,\n0,"Good, ""very"" good", yes ,\n1,NA,null,\n2,"two\nlines",01,\n',
    ],
)
@pytest.mark.filterwarnings("ignore:.*such as NA")
def test_variants_equal_the_clean_file(tmp_path, content):
    assert read(tmp_path, content) == WANTED


def test_named_columns_and_encodings(tmp_path):
    content = "Review,Stars,Shop\ncafé,5,a\n".encode("cp1252")
    found = read(tmp_path, content, text="review", label="stars", group="shop", encoding="cp1252")
    assert found == {"text": ["café"], "label": ["5"], "group": ["a"]}


def test_a_stray_quote_in_a_tsv_is_a_character(tmp_path):
    assert read(tmp_path, 'text\tlabel\n"Wow\tyes\nMeh\tno\n')["text"] == ['"Wow', "Meh"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "needs a header"),
        ("review,stars\nfine,5\n", "look like: 'review', 'stars'.*text= and label="),
        ("text,sentence,label\na,b,c\n", "2 columns that could be the text"),
        ("text,label\n", "no rows"),
        ("text,label\nfine,yes\nwell, no,no\n", "line 3: found 3 fields"),
        ("text,label\nfine,yes\n\nalone\n", "needs a label.*lines 4"),
        ("text,label\n,yes\n", "needs a text.*lines 2"),
        ('text,label\n"open,yes\nmore,no\n', "line 2: a quote"),
        ('text\tlabel\n"open\tyes\nshut"\tno\n', "line 3: this is either"),
        ("text,label\na,yes\nb,yes\nc,Yes\n", "differ only in letter case.*lines 4"),
        ("text,label\na,1\nb,1\nc,1.0\n", "or decimals.*lines 4"),
        ("text,label\na,yes\n\ufeffText,Label\nb,no\n", "header is repeated on lines 3"),
        ("text,label\ncafé,yes\n".encode("cp1252"), "encoding="),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("c,NA\nd,NA\n", "lines 12, 13 have a label such as NA"),
        ("Total,10\n", "lines 12 each"),
        ('"c,yes\n15",no\n', "further rows"),
    ],
)
def test_valid_rows_that_look_like_mistakes_are_kept_and_pointed_out(tmp_path, rows, message):
    with pytest.warns(UserWarning, match=message):
        assert len(read(tmp_path, "text,label\n" + "a,yes\nb,no\n" * 5 + rows)["text"]) > 10
