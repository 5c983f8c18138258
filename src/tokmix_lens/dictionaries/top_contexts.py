"""Find each code's top-activating tokens, and the text around them, in one pass."""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tokmix_lens.activations.live import Live
from tokmix_lens.activations.rows import Activations
from tokmix_lens.core.checks import check_count
from tokmix_lens.core.progress import progress_bar
from tokmix_lens.core.vocabulary import Vocabulary, readable
from tokmix_lens.dictionaries.autoencoder import Autoencoder
from tokmix_lens.dictionaries.reconstruction_error import batches_for, outsized_among, with_flags

_ENTRIES_AT_ONCE = 2**23


class _Best:
    """The highest values of each code so far, and their rows' numbers."""

    def __init__(self, n_codes: int, k: int, like: Tensor) -> None:
        self.values = like.new_full((n_codes, k), -torch.inf)
        self.numbers = torch.full((n_codes, k), -1, device=like.device)

    def add(self, z: Float[Tensor, "n n_codes"], first: int) -> None:
        # Soon few codes have a new entry in a batch, and only those are ranked.
        beaten = (z.amax(dim=0) > self.values[:, -1]).nonzero()[:, 0]
        k = self.values.shape[1]
        values, numbers = z.index_select(1, beaten).T.topk(min(k, len(z)), dim=1)
        values = torch.cat([self.values[beaten], values], dim=1)
        numbers = torch.cat([self.numbers[beaten], numbers + first], dim=1)
        values, order = values.sort(dim=1, descending=True, stable=True)
        self.values[beaten] = values[:, :k]
        self.numbers[beaten] = numbers.gather(1, order[:, :k])


@torch.no_grad()
def top_contexts(
    dictionary: Autoencoder,
    acts: Activations | Live,
    vocabulary: Vocabulary,
    codes: list[int] | None,
    *,
    k: int,
    window: int,
    progress: bool,
) -> pd.DataFrame:
    """The work of `Dictionary.top_contexts`."""
    check_count("k", k)
    window = window and check_count("window", window)
    if not hasattr(acts, "parts"):
        raise TypeError(
            f"Contexts need Activations or a stream, but got a {type(acts).__name__}. Use capture."
        )
    names = np.arange(dictionary.n_codes) if codes is None else np.array(codes)
    best, seen = _Best(len(names), k, dictionary.decoder), 0
    kept, places = np.arange(0), np.empty((0, 2 * window + 3), np.int64)
    table = pd.DataFrame()
    batch_size = min(8192, max(64, _ENTRIES_AT_ONCE // len(names)))
    total = len(acts) if hasattr(acts, "__len__") else None
    with progress_bar(None, "contexts", progress, total=total) as bar:
        for part in acts.parts():
            if "token_id" not in part.rows:
                raise ValueError(
                    "Contexts need a row for each token, with its id. Use capture with pool='tokens'."
                )
            first, batches = seen, batches_for(dictionary, part, batch_size)
            for rows, outsized in with_flags(batches, outsized_among(dictionary, part)):
                z = dictionary.encode_rows(rows, codes)
                if not dictionary.sparse:  # Outsized rows would top half of all dense codes.
                    z[outsized] = -torch.inf
                best.add(z, seen)
                seen += len(rows)
                bar.update(len(rows))
            numbers = np.unique(best.numbers.cpu().numpy())
            # A context can run across two parts, so those at the end of the last one are looked up again.
            table = pd.concat([table.tail(2 * window), part.rows]) if first else part.rows
            new = numbers[numbers >= max(0, first - window)]
            stays = np.isin(kept, numbers) & (kept < first - window)
            kept = np.append(kept[stays], new)
            places = np.concatenate([places[stays], _places(table, new - (seen - len(table)), window)])

    values, numbers = best.values.cpu().numpy(), best.numbers.cpu().numpy()
    code, rank = np.nonzero(values > (0 if dictionary.sparse else -np.inf))
    table = pd.DataFrame({"code": names[code], "rank": rank + 1, "value": values[code, rank]})
    described = _described(places, window, vocabulary).iloc[np.searchsorted(kept, numbers[code, rank])]
    return table.join(described.reset_index(drop=True))


def _places(rows: pd.DataFrame, numbers: Int[np.ndarray, "n"], window: int) -> Int[np.ndarray, "n fields"]:
    """For each of these rows: its text, its position, and the ids around it, with -1 where there is none."""
    text, position, ids = (rows[name].to_numpy() for name in ("text", "position", "token_id"))
    # Neighbours are looked up by place, since the user may have shuffled or thinned the rows.
    keys = text * (position.max() + window + 1) + position
    order = np.argsort(keys, kind="stable")
    wanted = keys[numbers, None] + np.arange(-window, window + 1)
    found = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]
    around = np.where(keys[found] == wanted, ids[found], -1)
    return np.column_stack([text[numbers], position[numbers], around])


def _described(places: Int[np.ndarray, "n fields"], window: int, vocabulary: Vocabulary) -> pd.DataFrame:
    spelling = {i: vocabulary.bytes_of(i) for i in np.unique(places[:, 2:]).tolist()} | {-1: b""}

    def spelt(ids: Int[np.ndarray, "n tokens"]) -> list[str]:
        return [readable(b"".join(map(spelling.__getitem__, row))) for row in ids.tolist()]

    before, token, after = map(spelt, np.split(places[:, 2:], [window, window + 1], axis=1))
    return pd.DataFrame(
        {"text": places[:, 0], "position": places[:, 1], "before": before, "token": token, "after": after}
    )
