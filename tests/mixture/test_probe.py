"""The probe as a scikit-learn classifier, and `find_mixture`."""

import enum

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tiny
import tokmix_lens as tml
from tokmix_lens.studies.find_mixture import _best_site

Mood = enum.Enum("Mood", "SAD CALM GLAD")


@pytest.fixture(scope="module")
def setting(examples):
    """A head, activations, and three classes that the activations determine."""
    model = tiny.build("transformers")
    acts = tml.capture(model, examples.text, 1, pool="mean")
    return tml.unembedding(model), acts, pd.qcut(acts.tensor[:, 0].numpy(), 3, labels=False)


def test_scikit_learn_can_clone_split_pipe_and_search(setting):
    head, acts, y = setting
    probe = tml.TokenMixtureProbe(head, k=12)
    assert is_classifier(probe)
    assert clone(probe).head is head
    scores = cross_val_score(probe, acts, y, cv=3)
    assert scores.min() > 0.7
    assert scores == pytest.approx(cross_val_score(probe, pd.DataFrame(acts.tensor.numpy()), y, cv=3))
    assert make_pipeline(StandardScaler(), probe).fit(acts, y).score(acts, y) > 0.8
    best = GridSearchCV(probe, {"k": [1, 12]}, cv=3, scoring="neg_log_loss").fit(acts, y).best_estimator_
    assert (best.k, best.direction(2).site) == (12, 1)


@pytest.mark.parametrize(
    "names",
    [
        ["b", "a", "c"],
        [7, -1, 3],
        [0.5, 1.5, 2.5],
        [True, False, False],
        [("a", 1), ("a", 2), ("b", 1)],
        list(Mood),
        [1, "two", 3.5],
    ],
)
def test_any_label_type(setting, names):
    head, acts, y = setting
    labels = pd.Series([names[i] for i in y], index=np.arange(len(y))[::-1])
    probe = tml.TokenMixtureProbe(head, k=12).fit(acts, labels)
    assert set(probe.predict(acts).tolist()) == set(names)
    assert probe.score(acts, labels) == np.mean(
        [a == b for a, b in zip(probe.predict(acts), labels, strict=True)]
    )
    assert probe.score(acts, labels) > 0.6
    scores = probe.direction(names[1])(acts).numpy()
    assert scores[y == 1].mean() > scores[y != 1].mean()


@pytest.mark.parametrize("solver", ["forward", "paper"])
@pytest.mark.parametrize("classes", [2, 3])
def test_the_token_table_is_the_whole_model(setting, solver, classes):
    head, acts, y = setting
    probe = tml.TokenMixtureProbe(head, k=6, solver=solver).fit(acts, y % classes)
    table = probe.tokens_
    assert table.token_id.nunique() == probe.n_tokens_ == 6
    assert (table.weight > 0).all()
    assert table.importance.is_monotonic_decreasing
    alpha = np.zeros((len(head.atoms), classes))
    alpha[table.token_id, table.label] = table.weight
    vectors = alpha.T @ head.atoms.numpy()
    best = table.drop_duplicates("token_id")
    assert best.label.tolist() == alpha[best.token_id].argmax(axis=1).tolist()
    assert probe.coef_ == pytest.approx(np.diff(vectors, axis=0) if classes == 2 else vectors, abs=1e-7)
    assert probe.direction(0).vector.numpy() == pytest.approx(vectors[0] - vectors[1:].mean(axis=0), abs=1e-5)
    assert probe.direction(0) is probe.direction(0)
    assert probe.predict_proba(acts).sum(axis=1) == pytest.approx(1)


def test_pitfall_19_scale_offset_and_half_precision_do_not_change_the_fit(setting):
    head, acts, y = setting
    large = (acts.tensor * 100 + 300).half()
    wanted = tml.TokenMixtureProbe(head, k=5).fit((large.float() - 300) / 100, y)
    found = tml.TokenMixtureProbe(head, k=5).fit(large, y)
    assert found.token_ids_.tolist() == wanted.token_ids_.tolist()
    assert found.weights_ * 100 == pytest.approx(wanted.weights_, rel=1e-2, abs=1e-3)


def test_a_fit_on_an_array_needs_its_site_and_then_steers_the_same(setting, plain):
    head, acts, y = setting
    probe = tml.TokenMixtureProbe(head).fit(acts.tensor, y)
    with pytest.raises(ValueError, match="site="):
        probe.direction(0)
    directions = probe.direction(0, site=1), clone(probe).fit(acts, y).direction(0)
    tiny.assert_close(*(tiny.log_probs(plain, hooks=[direction.steer(4)]) for direction in directions))


def test_bad_input(setting, plain):
    head, acts, y = setting
    probe, broken = tml.TokenMixtureProbe(head), acts.tensor.clone()
    broken[[3, 9], 0] = torch.nan
    with pytest.raises(NotFittedError):
        probe.predict(acts)
    for x, labels, message in (
        (acts, y[:-1], "276 rows but 275 labels"),
        (acts, [None, "", *y[2:]], r"2 of 276 are missing \(rows 0, 1\)"),
        (acts, ["a"] * len(y), "one class"),
        (acts, np.linspace(0, 1, len(y)), "put it in bins"),
        (broken, y, r"must be finite.*\(rows 3, 9\)"),
        (acts.tensor[:, :5], y, "width 32"),
        (torch.ones_like(broken), y, "same activations"),
        (tml.capture(tiny.build("transformers", seed=1), tiny.TEXTS, 1), [0, 1, 0], "another model"),
    ):
        with pytest.raises(ValueError, match=message):
            probe.fit(x, labels)
    for settings in ({"k": 0}, {"k": 2.5}, {"solver": "lasso"}, {"ridge": -1}, {"epochs": 1}):
        with pytest.raises(ValueError, match=f"{next(iter(settings))} must be"):
            tml.TokenMixtureProbe(head, **settings).fit(acts, y)
    probe.fit(acts, y)
    with pytest.raises(ValueError, match="Choose one of 0, 1, 2"):
        probe.direction("0")
    with pytest.raises(ValueError, match="came from site 2"):
        probe.predict(tml.capture(plain, tiny.TEXTS, 2))


def test_find_mixture_picks_the_site_that_holds_the_concept(plain, examples):
    plain.transformer.h[1].mlp.c_proj.weight.data[:, 9] *= 1e4  # Drowns what block 0 wrote.
    y = tml.capture(plain, examples.text, 0, pool="mean").tensor[:, 3]
    y = (y > y.median()).numpy()
    probe = tml.find_mixture(plain, examples.text, y, k=12, pool="mean", groups=examples.group)
    assert probe.site_ == probe.direction(True).site == 0
    assert probe.sites_.site.tolist() == [0, 1, 2]
    assert (probe.split_.groupby(examples.group).nunique() == 1).all()
    report = probe.report_.set_index("method")
    test = (probe.split_ == "test").to_numpy()
    acts = tml.capture(plain, examples.text, 0, pool="mean")
    assert report.accuracy["token mixture"] == probe.score(acts[test], y[test])
    assert (report.low.drop("majority class") > report.accuracy["majority class"]).all()


def test_find_mixture_never_looks_at_the_test_rows(plain, examples):
    first = tml.find_mixture(plain, examples.text, examples.label, k=4)
    texts = examples.text.where(first.split_ != "test", examples.text.str[::-1])
    second = tml.find_mixture(plain, texts, examples.label, k=4)
    assert second.split_.equals(first.split_)
    assert second.sites_.log_loss.to_numpy() == pytest.approx(first.sites_.log_loss.to_numpy(), abs=1e-4)
    assert second.coef_ == pytest.approx(first.coef_, abs=1e-3)


def test_one_rule_chooses_the_site_and_the_last_block_wins_only_alone(plain, examples):
    y = tml.capture(plain, examples.text, 2).tensor[:, 3]
    y = (y > y.median()).numpy()
    default = tml.find_mixture(plain, examples.text, y, readable=False)
    assert default.sites_.log_loss.idxmin() == 2
    assert default.site_ == 1
    for sites, wanted in ((range(3), 1), (["final", 2, 1, 0], 1), ([2], 2)):
        assert tml.find_mixture(plain, examples.text, y, sites=sites, readable=False).site_ == wanted


def test_labels_as_tensors_and_as_dates(setting):
    head, acts, y = setting
    wanted = tml.TokenMixtureProbe(head).fit(acts, y).score(acts, y)
    for labels in (list(torch.tensor(y)), y.astype("datetime64[ns]")):
        assert tml.TokenMixtureProbe(head).fit(acts, labels).score(acts, labels) == wanted


def test_activations_captured_another_way_get_a_warning(setting, plain):
    head, acts, y = setting
    probe = tml.TokenMixtureProbe(head).fit(acts, y)
    for options, message in (({}, "pool='last'"), ({"pool": "mean", "chat": True}, "chat=True")):
        with pytest.warns(UserWarning, match=f"these have {message}"):
            probe.predict(tml.capture(plain, tiny.TEXTS, 1, **options))


@pytest.mark.parametrize(
    ("error", "readability", "wanted"), [(0.01, 0, 4), (0.05, 0, 3), (0.05, [9, 9, 3, 1, 2, 9], 2)]
)
def test_a_tie_between_blocks_goes_to_the_most_readable_and_then_to_the_middle(error, readability, wanted):
    table = pd.DataFrame({"log_loss": [0.6, 0.5, 0.41, 0.42, 0.38, 0.1], "standard_error": error})
    assert _best_site(table.assign(readability=readability, site=range(6)), 6) == wanted


def test_find_mixture_refuses_padded_ids_without_their_mask(plain, examples):
    data = examples[:40]
    tokens = tml.tokenize(plain, data.text)
    with pytest.raises(ValueError, match="look padded"):
        tml.find_mixture(plain, tokens.ids, data.label)
    from_ids, from_texts = (tml.find_mixture(plain, x, data.label, k=3) for x in (tokens, iter(data.text)))
    assert from_ids.token_ids_.tolist() == from_texts.token_ids_.tolist()


@pytest.mark.filterwarnings("ignore:Not shown to beat chance")
def test_random_labels_are_seldom_said_to_beat_chance_and_uneven_classes_do_not_flatter(plain, examples):
    def found(share, seed):
        labels = np.random.default_rng(seed).permutation(len(examples)) < share * len(examples)
        return tml.find_mixture(plain, examples.text, labels, k=3, sites=[1], seed=seed)

    assert sum(found(0.5, seed).beats_chance_ for seed in range(6)) == 0
    uneven = found(0.02, 0)
    assert not uneven.beats_chance_
    assert uneven.report_.loc[0, ["accuracy", "balanced"]].tolist() == pytest.approx([0.98, 0.5], abs=0.02)
    assert not repr(uneven.fit(tml.capture(plain, examples.text, 1), examples.label)).startswith("Not shown")


@pytest.mark.filterwarnings("ignore:Not shown to beat chance", "ignore:.*truncated")
@pytest.mark.parametrize("pack", [None, "cut"])
def test_texts_that_are_equal_once_cut_do_not_leak(model, pack):
    random = np.random.default_rng(0)
    kept, cut = random.integers(3, 700, (30, 6)).repeat(4, axis=0), random.integers(3, 700, (120, 20))
    texts = np.hstack([np.zeros((120, 1), int), *((cut, kept) if pack is None else (kept, cut))]).tolist()
    labels, options = np.arange(120) // 4 % 2, {"sites": [1], "pack": pack, "max_length": 6}
    with pytest.warns(UserWarning, match="90 of 120 texts were joined"):
        probe = tml.find_mixture(model, texts, labels, **options)
    assert probe.n_joined_ == 90
    assert (probe.split_.groupby(np.arange(120) // 4).nunique() == 1).all()
    with pytest.warns(UserWarning, match="90 of 120 texts were joined"):
        tml.sweep(model, texts, labels, 2, baselines=False, controls=False, **options)


@pytest.mark.filterwarnings("ignore:Not shown to beat chance", "ignore:.*were joined")
def test_the_token_checks_keep_near_copies_together(plain, examples):
    texts, labels = [*examples.text[:60], *("RT " + examples.text[:60])], [*examples.label[:60]] * 2
    acts, found = tml.capture(plain, texts, 1), tml.find_mixture(plain, texts, labels, sites=[1])
    by_hand, groups = clone(found).fit(acts[:40], labels[:40]), [*range(60)] * 2
    assert tml.knock_out(by_hand, acts, labels, texts=texts, draws=5).n_test[0] == 40
    for probe, options in ((found, {}), (by_hand, {"texts": texts})):
        pd.testing.assert_frame_equal(
            *(tml.stability(probe, acts, labels, draws=1, **given) for given in (options, {"groups": groups}))
        )


@pytest.mark.filterwarnings("ignore:Not shown to beat chance")
def test_find_mixture_obeys_the_hooks_that_it_is_given_and_no_other(model, examples):
    hook, data = tiny.direction(model, 0).steer(8), examples[:60]
    with tml.hooked(model, tiny.direction(model, 0, seed=1).steer(8)):
        probe = tml.find_mixture(model, data.text, data.label, k=2, sites=[1], hooks=[hook])
    fitted = data.text[probe.split_ != "test"]
    assert probe.was_fitted_on(tml.capture(model, fitted, 1, hooks=[hook])).all()
    assert not probe.was_fitted_on(tml.capture(model, fitted, 1)).any()
