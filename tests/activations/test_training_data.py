import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
import tokmix_lens as tml
from tokmix_lens.activations.shuffle import one_epoch
from tokmix_lens.activations.training_data import _RandomAccess, as_training_data, held_out_rows


def first_batches(training, n, batch_size, done=0):
    return list(itertools.islice(training.batches(batch_size, 3, done, "cpu"), n))


@given(n=st.integers(1, 100_000), capacity=st.integers(50, 40_000))
def test_an_epoch_has_every_row_once_in_chunks_that_fit(n, capacity):
    chunks = [chunk.read() for chunk in one_epoch(np.copy, n, capacity=capacity, seed=0)]
    assert np.array_equal(np.sort(np.concatenate(chunks)), np.arange(n))
    assert max(map(len, chunks)) <= capacity * 1.001 + 1


@given(n=st.integers(4, 300), batch_size=st.integers(1, 90), done=st.integers(0, 9), listed=st.booleans())
def test_a_feed_starts_anywhere_and_never_serves_held_out_rows(n, batch_size, done, listed):
    rows = torch.arange(float(n))[:, None]
    training = as_training_data(list(rows.split(7)) if listed else rows, memory=4 * 50)
    whole = first_batches(training, done + 3, batch_size)
    training = as_training_data(list(rows.split(7)) if listed else rows, memory=4 * 50)
    assert torch.equal(torch.cat(first_batches(training, 3, batch_size, done)), torch.cat(whole[done:]))
    training = as_training_data(list(rows.split(7)) if listed else rows, memory=4 * 50)
    epoch = first_batches(training, 1, n - len(training.held_out))[0]
    assert sorted(torch.cat([epoch, training.held_out])[:, 0].tolist()) == list(range(n))


def test_whole_texts_are_held_out_in_any_order_of_rows():
    acts = tiny.token_rows()
    for rows in (acts, acts[np.random.default_rng(0).permutation(len(acts))]):
        held = held_out_rows(rows)
        assert 0.04 < len(held) / len(rows) < 0.1
        assert np.array_equal(np.flatnonzero(rows.rows.text.isin(rows.rows.text[held])), held)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("acts/", "load for a store"),
        (["a text"], "call capture or stream first"),
        ({1: torch.ones(9, 2)}, "of one site"),
        (torch.ones(9), r"tensors \[n, d_model\]"),
        (torch.ones(3, 2), "at least 4 rows"),
        (iter([]), "gave no rows"),
        ([torch.ones(9, 2), torch.ones(9, 3)], "width 2"),
        (torch.ones(9, 2).index_fill(0, torch.tensor(5), torch.nan), r"NaN or infinity \(rows 5\)"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        as_training_data(data)


def test_rows_that_are_moved_to_the_device_give_the_same_batches(plain, tmp_path, monkeypatch):
    store = tml.capture(plain, tiny.corpus(30), 1, pool="tokens", to=tmp_path, shard_tokens=200)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**9, 10**9))
    table = _RandomAccess(store, None)
    table.move_if_small(torch.device("cpu"))
    assert isinstance(table.data, torch.Tensor)
    torch.testing.assert_close(
        first_batches(table.training_data(9000), 30, 50),
        first_batches(as_training_data(store, memory=9000), 30, 50),
    )
