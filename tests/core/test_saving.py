"""Saved directions come back whole, and damaged ones are refused."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch

import tiny
import tokmix_lens as tml


@pytest.fixture
def joy(plain, examples):
    acts = tml.capture(plain, examples.text[:60], "final", pool="mean")
    return (
        tml.TokenMixtureProbe(tml.unembedding(plain), k=8)
        .fit(acts, examples.label[:60])
        .direction("positive")
    )


@pytest.fixture
def folder(joy, tmp_path):
    return joy.save(tmp_path / "joy")


def tensor_file(folder):
    return next(folder.glob("*.safetensors"))


def edit_manifest(folder, **changes):
    path = folder / "tokmix.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_pitfall_10_every_variant_comes_back_the_same(joy, plain, tmp_path):
    shared_name = f"(local)/{Path(tiny.checkpoint('gpt2')).name}"
    for original in (joy, -joy / 3, tiny.direction(plain, "embed"), tml.Direction(torch.ones(3), site=4)):
        loaded = tml.load(original.save(tmp_path / "one"))
        assert torch.equal(loaded.vector, original.vector)
        assert (loaded.site, loaded.name) == (original.site, original.name)
        assert loaded.origin == (original.origin and replace(original.origin, model=shared_name))
        if original.tokens is not None:
            pd.testing.assert_frame_equal(loaded.tokens, original.tokens, check_exact=True)
    assert len(list((tmp_path / "one").iterdir())) == 2


def test_loading_with_a_model_attaches_and_checks_it(folder, model):
    joy = tml.load(folder, model=model)
    clean = tiny.log_probs(model)
    model.add_hook(joy.steer(alpha=4))
    tiny.assert_differs(tiny.log_probs(model), clean)
    with pytest.raises(ValueError, match="another model"):
        tml.load(folder, model=tiny.build("transformers", seed=1))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pitfall_28_a_pickle_is_never_opened(folder, tmp_path):
    payload = pickle.dumps(Trap(tmp_path / "ran"))
    (tmp_path / "joy.pt").write_bytes(payload)
    with pytest.raises(ValueError, match="not a saved object"):
        tml.load(tmp_path / "joy.pt")
    for path in (tensor_file(folder), folder / "tokmix.json"):
        path.write_bytes(payload)
        with pytest.raises(ValueError, match="is damaged"):
            tml.load(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: tensor_file(f).write_bytes(tensor_file(f).read_bytes()[:-4]), "checksum"),
        (lambda f: tensor_file(f).write_bytes(tensor_file(f).read_bytes()[:-4] + b"1234"), "checksum"),
        (lambda f: tensor_file(f).unlink(), "tensor file is missing"),
        (lambda f: (f / "tokmix.json").write_text('{"format_'), "not a JSON manifest"),
        (lambda f: (f / "tokmix.json").write_text("[]"), "not a JSON manifest"),
        (lambda f: edit_manifest(f, fields={}), "checksum"),
        (lambda f: edit_manifest(f, sha256="../elsewhere"), "tensor file is missing"),
        (lambda f: edit_manifest(f, format_version=2), "format version 2.*Upgrade"),
        (lambda f: edit_manifest(f, kind="telescope"), "holds a 'telescope'"),
    ],
)
def test_pitfalls_10_28_damage_and_unknown_kinds_are_named(folder, damage, message):
    damage(folder)
    with pytest.raises(ValueError, match=message):
        tml.load(folder)


@pytest.mark.parametrize("failing", ["safetensors", "json"])
def test_a_save_that_dies_leaves_the_earlier_one(joy, folder, monkeypatch, failing):
    swap = Path.replace

    def die(self, target):
        if target.name.endswith(failing):
            raise OSError("disk full")
        return swap(self, target)

    monkeypatch.setattr(Path, "replace", die)
    with pytest.raises(OSError, match="disk full"):
        (-joy).save(folder)
    assert torch.equal(tml.load(folder).vector, joy.vector)


def test_other_peoples_files_are_never_overwritten(joy, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for target in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(FileExistsError, match="not an earlier save"):
            joy.save(target)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(FileNotFoundError, match="nothing at"):
        tml.load(tmp_path / "absent")
