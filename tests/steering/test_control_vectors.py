import shutil

import gguf
import huggingface_hub
import numpy as np
import pytest

import tiny
import tokmix_lens as tml


def foreign(path, tensors):
    writer = gguf.GGUFWriter(path, "controlvector")
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_pitfall_30_blocks_1_and_last_round_trip_and_block_0_is_refused(model, tmp_path):
    directions = [
        tml.decompose(tiny.direction(model, site, site), tml.unembedding(model), 5) for site in (1, -1)
    ]
    path = tml.to_gguf(directions, tmp_path / "v.gguf", alpha=-3)
    tensors = gguf.GGUFReader(path).tensors
    assert [(t.name, t.data.shape, t.data.dtype) for t in tensors] == [
        (f"direction.{i}", (32,), np.float32) for i in (1, 2)
    ]
    assert tiny.checkpoint("gpt2").encode() not in path.read_bytes()
    back = tml.load(path, model=model)
    wanted = tiny.log_probs(model, hooks=[each.steer(-3) for each in directions])
    tiny.assert_close(tiny.log_probs(model, hooks=[each.steer(1, units="vector") for each in back]), wanted)
    tiny.assert_close(back[0].reweighted({}, tml.unembedding(model)).vector, back[0].vector)
    with pytest.raises(ValueError, match="another model"):
        tml.load(path, model=tiny.build("transformers", seed=1))
    with pytest.raises(FileExistsError, match="overwrite"):
        tml.to_gguf(directions, path)
    for site in (0, "embed", "final"):
        with pytest.raises(ValueError, match="from 1 on"):
            tml.to_gguf(tiny.direction(model, site), tmp_path / "other.gguf")


def test_pitfall_30_other_peoples_vectors(plain, tmp_path):
    vector = np.arange(32, dtype=np.float32)
    found = tml.load(
        foreign(tmp_path / "a.gguf", {"direction.1": 0 * vector, "direction.2": vector}), model=plain
    )
    assert (found.site, found.vector.tolist()) == (2, vector.tolist())
    for tensors, message in (
        ({"direction.1": vector[:31]}, r"shape \(32,\)"),
        ({"direction.3": vector}, "out of range"),
        ({"direction.0": vector}, "not a control vector"),
        ({"token_embd.weight": vector}, "not a control vector"),
    ):
        with pytest.raises(ValueError, match=message):
            tml.load(foreign(tmp_path / "b.gguf", tensors), model=plain)
    for size in (0, 10, 60, -40):
        (tmp_path / "c.gguf").write_bytes((tmp_path / "a.gguf").read_bytes()[:size])
        with pytest.raises(ValueError, match="not a whole GGUF"):
            tml.load(tmp_path / "c.gguf")


def test_a_hub_id_is_fetched_and_a_mistyped_local_path_is_not(plain, tmp_path, monkeypatch):
    direction, asked = tiny.direction(plain), []
    direction.save(tmp_path / "remote" / "joy")
    tml.to_gguf(direction, tmp_path / "remote" / "joy.gguf")

    def download(repo, revision, allow_patterns):
        asked.append((repo, revision))
        files = [str(file.relative_to(tmp_path / "remote")) for file in (tmp_path / "remote").rglob("*.*")]
        for name in huggingface_hub.utils.filter_repo_objects(files, allow_patterns=allow_patterns):
            (tmp_path / "cache" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(tmp_path / "remote" / name, tmp_path / "cache" / name)
        return tmp_path / "cache"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    for name in ("lab/vectors/joy", "lab/vectors/joy.gguf"):
        tiny.assert_close(tml.load(name, model=plain, revision="v1").unit().vector, direction.unit().vector)
    with pytest.raises(FileNotFoundError, match="nothing at remote/jyo"):
        tml.load("remote/jyo")
    assert asked == [("lab/vectors", "v1")] * 2
    with pytest.raises(FileNotFoundError, match=r"has no tokmix\.json"):
        tml.load("lab/vectors")
