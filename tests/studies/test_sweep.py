import functools

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize

import tiny
import tokmix_lens as tml
from tokmix_lens.core import saving
from tokmix_lens.data.labels import number_labels
from tokmix_lens.stats.splits import partition
from tokmix_lens.studies.sweep_methods import Fitter


@functools.cache
def planted():
    """Random texts, labelled by two tokens' scores at block 1."""
    model = tiny.build("transformers")
    ids = torch.randint(3, 700, (500, 6), generator=torch.Generator().manual_seed(0)).tolist()
    acts, atoms = tml.capture(model, ids, range(3)), tml.unembedding(model).atoms
    score = acts[1].tensor @ (atoms[10] - atoms[20])
    return model, ids, (score > score.median()).numpy(), acts


def test_a_planted_concept_is_found_at_its_site_and_the_controls_lack_it():
    model, ids, labels, acts = planted()
    table = tml.sweep(model, ids, labels, [1, 2, 100, "all"], acts=acts, solver="both", epochs=3)
    best = table[table.chosen].fillna({"k": 0}).set_index(["method", "k"])
    assert len(best) == 5 * 4 + 2 + 7
    assert (table.groupby("method").solver.nunique() == 1).all()
    ours, recipe = best.loc["token mixture"], best.loc["paper's recipe"]
    assert (ours.index.tolist(), recipe.index.tolist()) == ([1, 2], [1, 2, 100, 700])
    assert (ours.site[2], ours.retention[2], recipe.retention[700], ours.saturates.sum()) == (1, 1, 1, 1)
    assert ours.accuracy[2] > 0.95
    assert ours.beats_chance[2]
    assert ours.of_dense[2] == pytest.approx(ours.accuracy[2] / best.accuracy["dense probe", 0])
    for control in ("shuffled labels", "Gaussian head", "rotated head", "random tokens"):
        assert best.lead_low[control, 2] > 0
        named = f"{control}, paper's recipe", 100
        assert best.lead[named] == pytest.approx(recipe.accuracy[100] - best.accuracy[named])
    assert best.low["text length", 0] < 0.5 < best.high["text length", 0]

    parts = partition(ids, *number_labels(labels, 500), None, 0).parts
    for row in table[table.role == "mixture"].itertuples():
        probe = tml.TokenMixtureProbe(tml.unembedding(model), row.k, solver=row.solver)
        probe.fit(acts[row.site][parts == "train"], labels[parts == "train"])
        assert probe.score(acts[row.site][parts == "test"], labels[parts == "test"]) == row.accuracy


def test_the_choice_never_sees_the_test_rows():
    model, ids, labels, acts = planted()
    held = torch.tensor(partition(ids, *number_labels(labels, 500), None, 0).parts == "test")[:, None]
    spoilt = {
        s: tml.Activations(torch.where(held, -a.tensor, a.tensor), a.origin, a.pool, a.rows)
        for s, a in acts.items()
    }
    a, b = (tml.sweep(model, ids, labels, [2, 8], acts=each) for each in (acts, spoilt))
    columns = ["method", "k", "site", "validation", "chosen", "saturates"]
    pd.testing.assert_frame_equal(a[columns], b[columns])
    assert (a.accuracy != b.accuracy).any()


def test_length_alone_is_seen_to_separate(plain, examples):
    texts = [text * (1 + 3 * (i % 2)) for i, text in enumerate(examples.text[:100])]
    table = tml.sweep(
        plain, texts, np.arange(100) % 2, 2, sites=[0], baselines=False, controls=["text length"]
    )
    assert table.set_index("method").low["text length"] > 0.7


def test_a_stopped_sweep_goes_on(plain, examples, tmp_path, monkeypatch):
    run = functools.partial(
        tml.sweep, plain, examples.text, examples.label, [2, 50], groups=examples.group, controls=False
    )
    wanted, inner, jobs = run(), Fitter.run, []

    def counted(fitter, job):
        jobs.append(job)
        if len(jobs) == 5:
            raise KeyboardInterrupt
        return inner(fitter, job)

    monkeypatch.setattr(Fitter, "run", counted)
    with pytest.raises(KeyboardInterrupt):
        run(to=tmp_path)
    pd.testing.assert_frame_equal(run(to=tmp_path), wanted)
    assert jobs[4] == jobs[5]
    assert not any(job in jobs[:4] for job in jobs[4:])
    with pytest.raises(FileExistsError, match="other 'seed'"):
        run(to=tmp_path, seed=1)


def test_a_folder_tells_keywords_by_their_value_and_not_by_whether_they_were_passed(tmp_path):
    model, ids, labels, _ = planted()
    few = {"sites": [1], "baselines": False, "controls": False, "max_length": 5, "to": tmp_path}
    run = functools.partial(tml.sweep, model, ids, labels, 2, **few)
    with pytest.warns(UserWarning, match="truncated"):
        wanted = run()
    assert wanted.attrs["kind"] == "sweep"
    record = saving.read(tmp_path / "settings")
    assert record.fields["reading"] == {"max_length": "5"}
    record.fields["reading"] |= {"chat": "False", "pool": "'last'", "like": "None"}
    saving.write(tmp_path / "settings", record)
    with pytest.warns(UserWarning, match="truncated"):
        pd.testing.assert_frame_equal(run(chat=False, pool="last", batch_tokens=64), wanted)
    with pytest.raises(FileExistsError, match="other 'reading'"):
        run(pool="mean")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ks": [0]}, "whole number"),
        ({"ks": []}, "empty"),
        ({"controls": ["x"]}, "shuffled labels"),
        ({"chat": True}, "captured already"),
        ({"sites": ["embed"]}, "lacks"),
    ],
)
def test_bad_input(options, message):
    model, ids, labels, acts = planted()
    with pytest.raises(ValueError, match=message):
        tml.sweep(model, ids, labels, acts=acts, **options)


def test_activations_of_other_texts_or_hooks_do_not_pass(tmp_path):
    model, ids, labels, acts = planted()
    with pytest.raises(ValueError, match="in this order"):
        tml.sweep(model, ids[::-1], labels[::-1], acts=acts)
    run = functools.partial(tml.sweep, model, ids, labels, 2, baselines=False, controls=False)
    for seed in (0, 1):
        steered = tml.capture(model, ids, [1], hooks=[tiny.direction(model, 0, seed).steer(40)])
        pd.testing.assert_frame_equal(run(acts=steered, to=tmp_path), run(acts=steered))


def test_on_shuffled_labels_nothing_beats_chance_however_uneven_the_classes():
    model, ids, _, acts = planted()
    for share in (0.5, 0.04):
        labels = np.random.default_rng(0).random(500) < share
        table = tml.sweep(model, ids, labels, 2, acts=acts[1], epochs=2).query("chosen")
        assert not table.beats_chance.any()
        assert not (table.lead_low > 0).any()
    assert table.set_index("method").loc[
        "majority class", ["accuracy", "balanced"]
    ].tolist() == pytest.approx([0.96, 0.5], abs=0.03)


def test_a_baseline_has_one_name_here_and_in_find_mixture():
    model, ids, labels, acts = planted()
    table = tml.sweep(model, ids, labels, 2, acts=acts[1], controls=["majority class"]).set_index("method")
    assert set(tml.find_mixture(model, ids, labels, 2, sites=[1]).report_.method) < set(table.index)
    parts = partition(ids, *number_labels(labels, 500), None, 0).parts
    x, train, test = acts[1].origin.as_seen(acts[1].tensor).numpy(), parts == "train", parts == "test"
    wanted = NearestCentroid().fit(x[train], labels[train]).score(x[test], labels[test])
    assert table.accuracy["difference in means"] == wanted
    means = normalize([x[train & (labels == label)].mean(axis=0) for label in (False, True)])
    assert table.accuracy["nearest by cosine"] == np.mean((x[test] @ means.T).argmax(axis=1) == labels[test])
    assert table.validation["difference in means"] != table.validation["nearest by cosine"]
    by_paper = tml.sweep(
        model, ids, labels, 2, acts=acts[1], solver="paper", baselines="linear probe", controls=False
    )
    assert by_paper.method.tolist() == ["paper's recipe", "dense probe"]


def test_hooks_act_and_a_folder_knows_which(tmp_path):
    model, ids, labels, _ = planted()
    run = functools.partial(tml.sweep, model, ids, labels, 2, sites=[1], baselines=False, controls=False)
    own, other = ([tiny.direction(model, 0, seed).steer(40)] for seed in (0, 1))
    wanted = run(acts=tml.capture(model, ids, [1], hooks=own))
    assert wanted.accuracy[0] != run().accuracy[0]
    for _ in range(2):
        pd.testing.assert_frame_equal(run(hooks=own, to=tmp_path), wanted)
    for hooks in (other, ()):
        with pytest.raises(FileExistsError, match="other"):
            run(hooks=hooks, to=tmp_path)
