import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.io import savemat

import tokmix_lens as tml
from tokmix_lens.papers.brain.alignment import score_alignment
from tokmix_lens.papers.brain.voxel_maps import standardised

RANDOM = np.random.default_rng(0)
WORDS = [f"word {i}" for i in range(90)]
RATING, HIDDEN, OTHER = RANDOM.normal(size=(3, 90))
NOISE = RANDOM.normal(size=(90, 600))
TUNED = NOISE + np.outer(RATING + 0.5 * HIDDEN, RANDOM.normal(size=600) * 0.4)


def aligned(voxels, score, regions=None):
    brain = tml.Brain(WORDS, RATING, voxels, regions)
    rating, scores = standardised(RATING[:, None])[:, 0], standardised(score[:, None])
    table = score_alignment(brain, rating, scores, level=0.05, draws=99, seed=0, progress=False)
    return table.set_index(["subject", "region", "metric"])


def test_the_figures_are_the_plain_formulas():
    voxels, score = TUNED.copy(), RATING + 3 * OTHER
    voxels[:, 598], voxels[3, 599] = 1, np.nan
    table = aligned({"a": voxels, "b": NOISE}, score, {"left": np.arange(200), "dot": [5]})
    for region, columns in (("all", voxels[:, :598]), ("left", voxels[:, :200])):
        brain, model = (stats.pearsonr(columns, x[:, None], axis=0) for x in (RATING, score))
        b, m = (each.statistic[brain.pvalue < 0.05] for each in (brain, model))
        assert table.value["a", region, "meta-correlation"] == pytest.approx(
            np.corrcoef(b, m)[0, 1], abs=1e-5
        )
        assert table.value["a", region, "sign agreement"] == pytest.approx(np.mean(b * m > 0))
        assert table.n_voxels["a", region, "sign agreement"] == len(b)
    assert table.loc["a", "dot", "sign agreement"][["value", "p"]].isna().all()
    each = table.value.xs(("all", "meta-correlation"), level=[1, 2])
    assert each["mean"] == pytest.approx((each["a"] + each["b"]) / 2)


def test_each_null_lacks_what_it_should():
    def row(voxels, score):
        return aligned(voxels, score).iloc[0]

    noise, copy, knowing = row(NOISE, RATING + OTHER), row(TUNED, RATING + OTHER), row(TUNED, RATING + HIDDEN)
    assert noise.value > 0.8  # The paper's figure is high for voxels of pure noise.
    assert noise.p > 0.05
    assert max(copy.p, knowing.p) < 0.05
    assert knowing.p_made_up == 0.01 < 0.05 < copy.p_made_up


def test_held_out_words_undo_overfitting(plain):
    table = tml.brain_alignment(plain, tml.Brain(WORDS, RATING, TUNED), [20, 100], epochs=3, draws=9)
    assert len(table) == 2 * 3 * 2 * 2
    assert table.chosen.sum() == 2 * 2 * 2
    r = table[table.k == 20].groupby("words").rating_r.mean()
    assert r["held out"] + 0.1 < r["all"]


def write_subject(folder, order):
    folder.mkdir()
    meta = {
        "dimx": 10,
        "roiColumnsAAL": np.array([np.arange(1, 201)[:, None], np.array([[600]])], dtype=object)[:, None],
        "roisAAL": np.array(["Angular_L", "Dot"], dtype=object)[:, None],
    }
    content = {
        "examples": TUNED[order],
        "labelsConcept": order[:, None] + 1,
        "labelsConcreteness": RATING[order, None],
    }
    savemat(
        folder / "data_180concepts_sentences.mat",
        content | {"keyConcept": np.array(WORDS, dtype=object)[:, None], "meta": meta},
    )


def test_pereiras_layout_and_plain_arrays_agree(tmp_path):
    write_subject(tmp_path / "M01", np.arange(90))
    write_subject(tmp_path / "P01", np.arange(90)[::-1])
    np.savez(tmp_path / "arrays.npz", voxels=np.stack([TUNED] * 2), words=WORDS, subjects=["M01", "P01"])
    ratings = pd.DataFrame({"Word": [word.upper() for word in WORDS], "Concreteness": RATING})[::-1]
    ratings.to_csv(tmp_path / "ratings.csv", sep=";", decimal=",", index=False)
    official = tml.read_brain(tmp_path)
    for brain in (official, tml.read_brain(tmp_path / "arrays.npz", ratings=tmp_path / "ratings.csv")):
        assert brain.words == WORDS
        assert brain.ratings == pytest.approx(RATING)
        assert brain.voxels["P01"] == pytest.approx(TUNED, abs=1e-6)
    assert {name: (c[0], c[-1]) for name, c in official.regions["P01"].items()} == {
        "Angular_L": (0, 199),
        "Dot": (599, 599),
    }
    (tmp_path / "broken.mat").write_text("not MATLAB")
    for path, options, message in (
        ("arrays.npz", {}, "without ratings"),
        ("arrays.npz", {"ratings": {"word 1": 2}}, "none or several"),
        ("broken.mat", {}, "MATLAB"),
        (".", {"paradigm": "pictures"}, "pictures.mat"),
    ):
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            tml.read_brain(tmp_path / path, **options)
    with pytest.raises(ValueError, match="a row for each word"):
        tml.Brain(WORDS, RATING, TUNED.T)
