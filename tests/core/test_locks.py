"""Writers that meet in one folder, and readers that meet a writer."""

import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pandas as pd
import pytest
import torch

import tokmix_lens as tml
from tokmix_lens.core import saving


def numbered(number):
    return tml.Direction(torch.full((8,), number + 1.0), site=1, name=str(number))


def is_whole(folder):
    found = tml.load(folder)
    return torch.equal(found.vector, numbered(int(found.name)).vector)


def save_often(number, folder, start):
    for _ in range(15):
        start.wait(timeout=60)
        numbered(number).save(folder)


@pytest.mark.parametrize("workers", ["threads", "processes"])
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_of_saves_at_once_one_stays_whole_and_readers_always_find_one(tmp_path, workers):
    folder, context = numbered(9).save(tmp_path / "joy"), multiprocessing.get_context("fork")
    kind, start = threading.Thread if workers == "threads" else context.Process, context.Barrier(3)
    writers = [kind(target=save_often, args=(number, folder, start), daemon=True) for number in range(3)]
    for writer in writers:
        writer.start()
    try:
        while all(writer.is_alive() for writer in writers):
            assert is_whole(folder)
    except BaseException:
        start.abort()
        raise
    for writer in writers:
        writer.join()
    assert not start.broken
    assert tml.load(folder).name in ("0", "1", "2")
    assert len(list(folder.iterdir())) == 2


def test_a_save_between_a_readers_two_files_gives_it_the_new_object(tmp_path, monkeypatch):
    folder, later, check = numbered(0).save(tmp_path / "joy"), [numbered(1)], saving.json.loads

    def save_meanwhile(content):
        if later:
            later.pop().save(folder)
        return check(content)

    monkeypatch.setattr(saving.json, "loads", save_meanwhile)
    assert tml.load(folder).name == "1"


def test_only_a_jobs_own_thread_saves_to_its_folder(tmp_path):
    with saving.locked(tmp_path, "direction"), ThreadPoolExecutor(1) as other:
        numbered(0).save(tmp_path)
        for write in (numbered(1).save, saving.delete):
            with pytest.raises(FileExistsError, match="Another job"):
                other.submit(write, tmp_path).result()
        assert other.submit(tml.load, tmp_path).result().name == "0"
    assert tml.load(numbered(1).save(tmp_path)).name == "1"


@pytest.mark.parametrize("name", ["table.csv", "vector.gguf"])
def test_of_two_writers_of_a_new_file_one_is_refused(tmp_path, monkeypatch, name):
    both_writing = threading.Barrier(2)

    def wait_for_the_other(_):
        with suppress(threading.BrokenBarrierError):
            both_writing.wait(timeout=0.3)

    def write(number):
        if name.endswith("csv"):
            return tml.save_table(pd.DataFrame({"n": [number]}), tmp_path / name)
        return tml.to_gguf(numbered(number), tmp_path / name, units="raw")

    monkeypatch.setattr(os, "fsync", wait_for_the_other)
    with ThreadPoolExecutor(2) as pool:
        errors = [job.exception() for job in [pool.submit(write, number) for number in range(2)]]
    assert {type(error) for error in errors} == {type(None), FileExistsError}
    assert os.listdir(tmp_path) == [name]
