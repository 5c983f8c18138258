"""Capture into a folder, alone or as one rank of a `torchrun` job."""

import hashlib
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from tokmix_lens.activations.rows import Activations
from tokmix_lens.activations.store import KIND, Store
from tokmix_lens.activations.store_writer import Writer, check_disk, prepare
from tokmix_lens.capturing.packing import Window, Windows, index_of, key_of
from tokmix_lens.capturing.pooling import collect
from tokmix_lens.core import saving, torchrun
from tokmix_lens.core.checks import check_count
from tokmix_lens.core.origin import Origin
from tokmix_lens.core.progress import progress_bar
from tokmix_lens.core.site import Site

_SHARD_TOKENS = 2**16
_SHARD_BYTES = 2**27


def capture_to(
    folders: dict[Site, Path],
    windows: Windows,
    origins: dict[Site, Origin],
    *,
    overwrite: bool,
    shard_tokens: int | None,
    batch_tokens: int | None,
    progress: bool,
) -> dict[Site, Activations]:
    """Write the shards that each site's folder lacks, then its manifest."""
    team = torchrun.join()
    if shard_tokens is None:
        fitting = _SHARD_BYTES // (4 * windows.host.d_model * len(folders))
        every_token = windows.reading.pool == "tokens"
        shard_tokens = min(_SHARD_TOKENS, max(1, fitting)) if every_token else _SHARD_TOKENS
    check_count("shard_tokens", shard_tokens)
    settings = {"max_tokens": windows.reading.max_tokens, "shard_tokens": shard_tokens}
    expected = windows.estimate_rows()
    groups = windows.groups(shard_tokens)
    first = next(groups)
    with ExitStack() as stack:
        if team.leads:
            witness = collect(windows, first[:1], list(folders), batch_tokens)
            for site, folder in folders.items():
                stack.enter_context(saving.locked(folder, KIND))
                prepare(folder, origins[site], settings, witness[site][-16:], overwrite)
        team.wait()
        writers = {site: Writer(folder, origins[site], settings) for site, folder in folders.items()}
        if team.leads:
            needed = sum(writer.bytes_to_come(expected or 0) for writer in writers.values())
            check_disk(next(iter(folders.values())), needed)
        with progress_bar(None, "capture", progress and team.leads, total=expected) as bar:
            groups = chain([first], groups)
            written = _write_shards(writers, windows, groups, batch_tokens=batch_tokens, team=team, bar=bar)
        team.wait()
        if team.leads:
            digest = hashlib.sha256("".join(written[0]).encode()).hexdigest()
            for site, writer in writers.items():
                data = origins[site].data | {"n_texts": windows.n_texts, "sha256": digest}
                writer.finish(
                    *written, windows.n_truncated, replace(origins[site], reading=windows.as_read, data=data)
                )
        team.wait()
        return {site: Store(folder, saving.read(folder)) for site, folder in folders.items()}


def _write_shards(
    writers: dict[Site, Writer],
    windows: Windows,
    groups: Iterable[list[Window]],
    *,
    batch_tokens: int | None,
    team: torchrun.Ranks,
    bar: Any,
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Returns each shard's key, and where each shard and each text ends.

    Every rank tokenises everything, so the shards are the same however many ranks there are.
    """
    keys, sizes, runs = [], [], []
    for number, group in enumerate(groups):
        index, key = index_of(group, windows.reading.pool), key_of(group)[:24]
        keys.append(key)
        sizes.append(len(index))
        runs.append(np.unique(index["text"], return_counts=True))
        lacking = [site for site, writer in writers.items() if not writer.has(number, key)]
        if lacking and number % team.size == team.rank:
            for site, rows in collect(windows, group, lacking, batch_tokens).items():
                writers[site].write(number, key, rows, index)
        bar.update(len(index))
    texts, counts = map(np.concatenate, zip(*runs, strict=True))
    return keys, np.cumsum(sizes), np.bincount(texts, counts).astype(np.int64).cumsum()
