"""One file of a store: rows, what they are, and a checksum for each."""

import zlib
from pathlib import Path

import safetensors.torch
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tokmix_lens.core import saving

PATTERN = "shard-*.safetensors"


class Shard:
    """A shard, memory-mapped for as long as this object or a view of its tensors lives."""

    def __init__(self, folder: Path, number: int) -> None:
        self.path = shard_path(folder, number)
        try:
            with safetensors.safe_open(self.path, "pt") as file:
                self.key, self._crc = file.metadata()["key"], file.metadata().get("columns")
                self._columns = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            self._rows, self._checks = self._columns.pop("rows"), self._columns.pop("checks")
        except FileNotFoundError:
            raise self.damaged("is missing") from None
        except (safetensors.SafetensorError, KeyError, TypeError) as error:
            raise self.damaged("is cut short, or is not a shard") from error

    def __len__(self) -> int:
        return len(self._rows)

    def columns(self) -> dict[str, Int[Tensor, "n"]]:
        """What the rows are. A shard need not have a checksum for this."""
        if self._crc not in (None, _crc(self._columns)):
            raise self.damaged("has tokens that don't match their checksum")
        return self._columns

    def read(self, numbers: Int[Tensor, "n"], out: Float[Tensor, "n d_model"]) -> None:
        """Copy rows to `out`, and refuse any that have changed since they were written."""
        direct = self._rows.dtype == out.dtype
        rows = torch.index_select(self._rows, 0, numbers, out=out if direct else None)
        if not torch.equal(_checksums(rows), self._checks[numbers]):
            raise self.damaged("has rows that don't match their checksums")
        if not direct:
            out.copy_(rows)

    def damaged(self, cause: str) -> ValueError:
        return ValueError(
            f"The store {self.path.parent} is damaged: {self.path.name} {cause}. Restore that file from a "
            "copy; or delete it and run the same capture again, which fills the gap."
        )


def shard_path(folder: Path, number: int) -> Path:
    """Shards are found by number, so a manifest can't point outside its folder."""
    return folder / PATTERN.replace("*", f"{number:06d}")


def write_shard(
    folder: Path, number: int, key: str, rows: Float[Tensor, "n d_model"], columns: dict[str, Tensor]
) -> None:
    """Write a shard whole or not at all. `key` names the tokens that it was computed from."""
    tensors = columns | {"rows": rows, "checks": _checksums(rows)}
    metadata = {"key": key, "columns": _crc(columns)}
    saving.write_file(shard_path(folder, number), safetensors.torch.save(tensors, metadata))


def _crc(columns: dict[str, Tensor]) -> str:
    content = b"".join(name.encode() + columns[name].numpy().tobytes() for name in sorted(columns))
    return str(zlib.crc32(content))


def _checksums(rows: Float[Tensor, "n d_model"]) -> Int[Tensor, "n"]:
    bits = torch.int32 if rows.element_size() == 4 else torch.int16
    return rows.view(bits).sum(dim=1, dtype=bits) + 1  # Plus 1, so that a zeroed file fails.
