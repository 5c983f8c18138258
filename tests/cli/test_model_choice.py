"""Which model a command loads, and what the files that we write say of the user's machine."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import lens_saes
import tiny
import tokmix_lens as tml
from tokmix_lens.cli import main
from tokmix_lens.core import locks

PRIVATE = "alices-home"


def run(*args):
    with pytest.raises(SystemExit) as stop:
        main([str(arg) for arg in args])
    return stop.value.code


@pytest.fixture
def requested(monkeypatch):
    """The names of the models that commands ask for. None is loaded."""
    names = []

    def refuse(name, **_):
        names.append(name)
        raise ValueError("Stopped here.")

    monkeypatch.setattr(tml, "load_model", refuse)
    return names


@pytest.fixture
def home(tmp_path, monkeypatch, examples):
    """A user's folder with a model, a corpus and labelled texts."""
    folder = tmp_path / PRIVATE
    shutil.copytree(tiny.checkpoint("gpt2"), folder / "gpt2")
    (folder / "corpus.txt").write_text("\n".join(tiny.corpus(30)))
    (folder / "unseen.txt").write_text("\n".join(text.upper()[::-1] for text in tiny.corpus(6)))
    examples[:80].to_csv(folder / "task.csv")
    monkeypatch.chdir(tmp_path)
    return folder


@pytest.mark.parametrize(
    ("made_on", "loaded"),
    [
        ("owner/name", "owner/name"),
        ("pythia-70m", "EleutherAI/pythia-70m"),
        ("/cache/models--owner--name/snapshots/0a1b", "owner/name"),
        ("/home/alice/gpt2", None),
        ("C:\\Users\\alice\\gpt2", None),
        ("GPT2LMHeadModel", None),
    ],
)
def test_every_command_loads_the_objects_own_model_or_asks(home, requested, capsys, made_on, loaded):
    conca = tiny.conca()
    conca.origin = replace(conca.origin, model=made_on)
    conca.save("conca")
    for command in (
        ("compare", "conca", "--texts", home / "unseen.txt"),
        ("browse", "conca", "--texts", home / "unseen.txt"),
        ("steer", "conca", "--code", 1, "--prompt", "I"),
        ("export", "conca", "--code", 1, "--kl", 0.1, "--out", "a.gguf"),
        ("reproduce", "token-mixture", "--dictionary", "conca", "--task", home / "task.csv", "--out", "out"),
    ):
        assert run(*command) == 1
        assert ("--model" in capsys.readouterr().err) == (loaded is None)
    assert requested == [loaded] * (5 if loaded else 0)


def test_an_sae_lens_folder_names_its_model_and_two_models_need_a_choice(home, requested, capsys):
    for name in ("gpt2-small", "gemma-2-2b"):
        sae = lens_saes.sae()
        sae.cfg.metadata.model_name = name
        sae.save_model(name)
        run("compare", name, "--texts", home / "unseen.txt")
    run("compare", "gpt2-small", "gemma-2-2b", "--texts", home / "unseen.txt")
    assert requested == ["gpt2", "google/gemma-2-2b"]
    assert "different models" in capsys.readouterr().err


def test_a_second_command_is_kept_out_of_a_folder_in_use(home, requested, capsys):
    Path("out").mkdir()
    with locks.for_job(Path("out")):
        assert run("probe", home / "task.csv", "--out", "out", "--overwrite") == 1
    assert "Another job" in capsys.readouterr().err
    assert run("probe", home / "task.csv", "--out", "new/out") == 1
    assert (len(requested), Path("new").exists()) == (1, False)


def leaking(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [str(path.relative_to(folder)) for path in files if PRIVATE.encode() in path.read_bytes()]


def test_no_command_writes_a_local_path(home):
    out, task, corpus = home / "out", home / "task.csv", home / "corpus.txt"
    model, unseen = ("--model", home / "gpt2"), ("--texts", home / "unseen.txt")
    small = "--width", 64, "--steps", 2, "--batch-size", 64
    for command in (
        ("capture", corpus, "--site", 1, *model, "--out", out / "store"),
        ("train", out / "store", *small, "--out", out / "conca"),
        ("train", corpus, "--site", 1, *small, *model, "--out", out / "live"),
        ("export", out / "conca", "--code", 1, *model, "--out", out / "code.gguf"),
        ("export", out / "conca", "--out", out / "lens"),
        ("browse", out / "conca", "--texts", out / "store", "--code", 1, *model, "--out", out / "codes.html"),
        (
            "compare",
            out / "conca",
            *unseen,
            "--task",
            task,
            "--only",
            "sparse_probing",
            *model,
            "--out",
            out / "c",
        ),
        (
            "reproduce",
            "token-mixture",
            "--task",
            task,
            "-k",
            2,
            "--site",
            1,
            "--draws",
            5,
            *model,
            "--out",
            out / "r",
        ),
        ("probe", task, "--k", 2, "--site", 1, *model, "--out", out / "probe"),
    ):
        assert run(*command) == 0
    assert leaking(out) == []


@pytest.mark.parametrize("spelling", ["absolute", "relative", "windows"])
def test_no_function_writes_a_local_path(home, spelling):
    model = tml.attach(tml.load_model(str(home / "gpt2"), host="transformers"), tokenizer=tiny.tokenizer())
    names = {"absolute": str(home / "gpt2"), "relative": f"{PRIVATE}/gpt2", "windows": f"C:\\{PRIVATE}\\gpt2"}
    model.config.name_or_path = names[spelling]
    out, joy, data = home / "out", tiny.direction(model), tml.read_labelled(home / "task.csv")
    store = tml.capture(model, home / "corpus.txt", 1, pool="tokens", hooks=[joy.steer(1)], to=out / "store")
    sae = tml.train_sae(store, width=64, steps=2, batch_size=64, device="cpu", progress=False)
    joy.save(out / "joy")
    sae.save(out / "sae")
    tml.to_gguf(joy, out / "joy.gguf")
    tml.show_scores(model, joy, "A day").save(out / "scores.html")
    tml.save_report({"direction": joy, "store": store}, out / "report.html")
    tml.sweep(
        model, data.text, data.label, [2], sites=[1], baselines=[], controls=[], like=store, to=out / "s"
    )
    assert leaking(out) == []
