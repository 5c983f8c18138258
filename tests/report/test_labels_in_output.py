"""A number stays a number and text stays text, in tables and in plots."""

import pandas as pd
import pytest

import tokmix_lens as tml
from tokmix_lens.models.attach import host_of
from tokmix_lens.models.measure_origin import model_origin
from tokmix_lens.studies.study_folder import opened


def test_a_label_that_is_a_number_is_written_as_one(tmp_path):
    table = pd.DataFrame({"-1": ["-1", "+1", "-0.5", "-1e-3"], "formula": ["-1+A1", "-", "-1\n=A1", "+"]})
    read = pd.read_csv(tml.save_table(table, tmp_path / "t.csv"))
    assert read["-1"].tolist() == [-1, 1, -0.5, -0.001]
    assert read["formula"].tolist() == [f"'{text}" for text in table["formula"]]


def test_a_label_is_no_field_of_a_hover_template():
    table = pd.DataFrame({"x": [0.5, 1], "y": [2.0, 3], "label": ["%{y}", "plain"]})
    odd, plain = (trace.hovertemplate for trace in tml.plots.tsne(table).data)
    assert odd.count("%{") == plain.count("%{") == 2


@pytest.mark.parametrize("named", [True, False])
def test_several_patching_results_get_a_panel_each(named):
    one = pd.DataFrame({"site": ["embed", 0], "position": 1, "token": "a", "recovered": [0.1, 0.2]})
    both = pd.concat([one.assign(method="stream"), one.assign(method="codes", recovered=[0.3, 0.4])])
    figure = tml.plots.patching(both if named else both.drop(columns="method"))
    assert [trace.z.ravel().tolist() for trace in figure.data] == [[0.1, 0.2], [0.3, 0.4]]
    titles = [note.text for note in figure.layout.annotations]
    assert titles == (["stream", "codes"] if named else ["(1)", "(2)"])


def test_a_studys_score_that_is_cut_short_is_named(plain, tmp_path):
    with opened(tmp_path, model_origin(host_of(plain))[0], {}) as study:
        study.kept("first", lambda: pd.DataFrame({"accuracy": [0.5]}))
        [path] = (tmp_path / "scores").iterdir()
        path.write_bytes(path.read_bytes()[:-3])
        with pytest.raises(ValueError, match=rf"{path.name} is damaged"):
            study.kept("first", pd.DataFrame)
