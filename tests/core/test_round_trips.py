"""Whatever is saved comes back, and damage to any byte is either harmless or named."""

import shutil
import tempfile
from pathlib import Path

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
import tokmix_lens as tml
from planted import noise
from tokmix_lens.conca.config import NORMS, SURROGATES

FIXTURES = Path(__file__).parents[1] / "saved"


@given(
    st.integers(0, 99),
    st.integers(2, 40),
    st.integers(0, 99) | st.sampled_from(["embed", "final"]),
    st.none() | st.text(),
)
def test_any_direction(seed, width, site, name):
    made = tml.decompose(
        noise(width, seed=seed) * 10.0 ** (seed % 9 - 4), noise(50, width, seed=100), 3, site=site
    )
    made.name = name
    with tempfile.TemporaryDirectory() as folder:
        back = tml.load(made.save(Path(folder) / "d"))
    assert torch.equal(back.vector, made.vector)
    assert (back.site, back.name, back.explained) == (site, name, made.explained)
    pd.testing.assert_frame_equal(back.tokens, made.tokens, check_exact=True)


@settings(max_examples=15)
@given(
    st.sampled_from(NORMS), st.sampled_from(SURROGATES), st.booleans(), st.integers(2, 9), st.integers(0, 99)
)
def test_any_conca(norm, surrogate, affine, quarter, seed):
    rows = noise(300, 6, seed=seed)
    made = tiny.trained(
        rows, tiny.surrogate(norm=norm, surrogate=surrogate, affine=affine, width=4 * quarter, steps=2)
    )
    with tempfile.TemporaryDirectory() as folder:
        back = tml.load(made.save(Path(folder) / "c"))
    assert back.config == made.config
    assert torch.equal(back(rows), made(rows))
    assert torch.equal(back.level("on"), made.level("on"))


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("saves"), tiny.build("transformers")
    tml.capture(model, tiny.TEXTS, 1, pool="tokens", to=folder / "store")
    tiny.direction(model).save(folder / "direction")
    tiny.conca().save(folder / "conca")
    return folder


@settings(max_examples=200)
@given(
    kind=st.sampled_from(["direction", "conca", "store"]),
    which=st.integers(0, 9),
    place=st.integers(0, 10**6),
    cut=st.booleans(),
)
def test_any_damage(saves, kind, which, place, cut):
    def content(thing):
        return (
            [thing.tensor, torch.tensor(thing.rows.to_numpy())]
            if kind == "store"
            else list(thing.state_dict().values())
        )

    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(saves / kind, Path(folder) / kind))
        files = sorted(copy.glob("[!.]*"))
        file = files[which % len(files)]
        blob = bytearray(file.read_bytes())
        blob[place % len(blob)] ^= 4
        file.write_bytes(blob[: place % len(blob)] if cut else blob)
        try:
            found = content(tml.load(copy))
        except ValueError as error:
            message = str(error)
            assert "damaged" in message or "pgrade" in message
        else:
            assert all(map(torch.equal, found, content(tml.load(saves / kind))))


def test_what_version_0_2_saved_still_opens_and_computes_the_same(plain):
    """The folders in tests/saved were written by that release. Never write them again."""
    store, wanted = tml.load(FIXTURES / "store", model=plain), pd.read_json(FIXTURES / "figures.json")
    assert store.rows.position.tolist() == list(range(1, len(store) + 1))
    assert tml.load(FIXTURES / "direction", model=plain)(store).tolist() == pytest.approx(
        wanted.direction, abs=1e-4
    )
    for name in ("conca", "sae"):
        assert tml.load(FIXTURES / name, model=plain)(store)[:, 0].tolist() == pytest.approx(
            wanted[name], abs=1e-4
        )


def test_a_checkpoint_of_version_0_2_goes_on_as_it_would_have(tmp_path):
    with pytest.warns(UserWarning, match="step 3 of 6"):
        stopped = tml.load(FIXTURES / "checkpoint")
    rows = noise(200, 4)
    finished = tml.train_conca(rows, resume=stopped, device="cpu")
    assert finished(rows[:6])[:, 0].tolist() == pytest.approx(
        pd.read_json(FIXTURES / "figures.json").checkpoint[:6], abs=1e-4
    )
