"""The saved form: a folder with a JSON manifest and a safetensors file. Nothing is ever unpickled."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import safetensors.torch
from torch import Tensor

from tokmix_lens.core import limits, locks
from tokmix_lens.core.checks import check_flags
from tokmix_lens.core.messages import argument

FORMAT_VERSION = 1
MANIFEST = "tokmix.json"
_DIGEST = re.compile(r"[0-9a-f]{64}")
_DRAFT = re.compile(r"\.tokmix-[0-9a-f]{32}")
_OURS = re.compile(rf"tensors-[0-9a-f]{{16}}\.safetensors|{_DRAFT.pattern}")


class Saved(NamedTuple):
    """What a folder holds."""

    kind: str
    fields: dict[str, Any]
    tensors: dict[str, Tensor]


def write(path: str | os.PathLike[str], saved: Saved) -> Path:
    """Save to a new folder, or over an earlier save.

    The tensor file is named after its content and the manifest is swapped in last, so a crash at any
    moment leaves either the old object or the new one. Of two saves at once, the later one stays.
    """
    folder = Path(path).expanduser()
    check_target(folder, saved.kind)
    blob = safetensors.torch.save({name: t.detach().cpu().contiguous() for name, t in saved.tensors.items()})
    digest = _checksum(saved.fields, blob)
    manifest = {
        "format_version": FORMAT_VERSION,
        "kind": saved.kind,
        "sha256": digest,
        "fields": saved.fields,
    }
    folder.mkdir(parents=True, exist_ok=True)
    with locks.for_save(folder):
        check_target(folder, saved.kind)  # Another save may have come first.
        write_file(folder / _tensor_file(digest), blob)
        write_file(folder / MANIFEST, json.dumps(manifest, indent=1).encode())
        _remove_our_files(folder, keep=_tensor_file(digest))
    return folder


def delete(folder: Path) -> None:
    """Remove a save. The folder goes too, unless it holds other files."""
    with locks.for_save(folder):
        (folder / MANIFEST).unlink(missing_ok=True)
        _remove_our_files(folder)
    with suppress(OSError):
        folder.rmdir()


def read(path: str | os.PathLike[str], *kinds: str) -> Saved:
    """Open a saved folder, after checking its version, its checksum and that it is of one of `kinds`."""
    folder = Path(path).expanduser()
    if not folder.exists():
        raise FileNotFoundError(f"There is nothing at {folder}. Pass the folder that save() wrote.")
    if not (folder / MANIFEST).is_file():
        inside = sorted(p.parent.name for p in folder.glob(f"*/{MANIFEST}"))
        hint = f"Pass one of the folders in it: {', '.join(inside)}." if inside else "Pass what save() wrote."
        raise ValueError(f"{folder} is not a saved object: wanted a folder that holds {MANIFEST}. {hint}")

    while True:  # Readers take no lock, as the folder may be read-only.
        with (folder / MANIFEST).open("rb") as file:
            try:
                return _read_from(file, folder, kinds)
            except FileNotFoundError:
                # If the manifest is another file by now, a save has replaced the object under our hands.
                if os.path.samestat(os.fstat(file.fileno()), (folder / MANIFEST).stat()):
                    raise _damaged(folder, "its tensor file is missing") from None


def _damaged(folder: Path, cause: str) -> ValueError:
    return ValueError(f"{folder} is damaged: {cause}. Restore it from a copy, or save it again.")


def _read_from(manifest_file: BinaryIO, folder: Path, kinds: tuple[str, ...]) -> Saved:
    damaged, size = partial(_damaged, folder), os.fstat(manifest_file.fileno()).st_size
    what = f"The size in bytes of {folder / MANIFEST}"
    limits.check_limit(size, limits.MANIFEST_BYTES, what, "It is not one that we wrote.")
    try:
        manifest = json.loads(manifest_file.read())
        newer = manifest["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(f"{MANIFEST} is not a JSON manifest with a format version") from error
    if newer:
        raise ValueError(
            f"{folder} has format version {manifest['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade tokmix_lens."
        )
    if kinds and manifest.get("kind") not in kinds:
        raise ValueError(
            f"{folder} holds a {manifest.get('kind')!r}, and wanted {' or '.join(map(repr, kinds))}. "
            "Open it with tokmix_lens.load; if that fails too, upgrade tokmix_lens."
        )
    digest = str(manifest.get("sha256"))
    if not _DIGEST.fullmatch(digest):
        raise damaged("its tensor file is missing")
    blob = (folder / _tensor_file(digest)).read_bytes()
    if _checksum(manifest.get("fields"), blob) != digest:
        raise damaged("its contents don't match their checksum")
    try:
        return Saved(str(manifest.get("kind")), manifest["fields"], safetensors.torch.load(blob))
    except safetensors.SafetensorError as error:
        raise damaged("its tensor file is not in the safetensors format") from error


def _remove_our_files(folder: Path, keep: str = "", names: re.Pattern[str] = _OURS) -> None:
    for entry in folder.iterdir():
        if names.fullmatch(entry.name) and entry.name != keep:
            entry.unlink()


def sweep_drafts(folder: Path) -> None:
    """Remove the half-written files that a killed process left."""
    _remove_our_files(folder, names=_DRAFT)


def manifest_of(folder: Path) -> dict[str, Any]:
    """A folder's manifest, unchecked; empty if it has none that can be read."""
    with suppress(OSError, ValueError, TypeError, RecursionError), (folder / MANIFEST).open("rb") as file:
        return dict(json.loads(file.read(limits.MANIFEST_BYTES)))
    return {}


def check_target(folder: Path, kind: str) -> None:
    """Refuse a path that holds anything but an earlier save of this kind."""
    names = locks.contents(folder) if folder.is_dir() else []
    if MANIFEST in names:
        if (found := manifest_of(folder).get("kind", kind)) != kind:  # A damaged save may be replaced.
            raise FileExistsError(
                f"{folder} holds saved {found!r}, not {kind!r}. Choose a new or empty folder."
            )
    elif folder.is_file() or not all(map(_OURS.fullmatch, names)):
        raise FileExistsError(f"{folder} exists and is not an earlier save. Choose a new or empty folder.")


@contextmanager
def locked(folder: Path, kind: str) -> Iterator[None]:
    """Keep a folder for one long job. The lock ends with the process, however that ends."""
    check_target(folder, kind)
    folder.mkdir(parents=True, exist_ok=True)
    with locks.for_job(folder):
        check_target(folder, kind)  # A save may have come first.
        yield


def _checksum(fields: Any, blob: bytes) -> str:
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode())
    digest.update(blob)
    return digest.hexdigest()


def _tensor_file(digest: str) -> str:
    return f"tensors-{digest[:16]}.safetensors"


def check_free(target: Path, overwrite: bool) -> None:
    """The one overwrite guard: refuse a file, or a folder with anything in it, unless `overwrite` is set."""
    check_flags(overwrite=overwrite)
    taken = locks.contents(target) if target.is_dir() else target.exists()
    if taken and not overwrite:
        state = "is not empty" if target.is_dir() else "exists"
        raise FileExistsError(
            f"{target} {state}. Choose another path, or pass {argument('overwrite', True)}."
        )


def write_guarded(target: Path, content: bytes, overwrite: bool) -> None:
    """Write a file that passes `check_free`. Of two writers of a new file at once, one is refused."""
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Can't write {target}: there is no folder {target.parent}. Make it first.")
    with locks.turn(target.parent):
        check_free(target, overwrite)
        write_file(target, content)


def write_file(target: Path, content: bytes) -> None:
    """Write a file whole or not at all."""
    draft = target.with_name(f".tokmix-{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        message = f"Can't write {target}: {error.strerror or error}."
        raise OSError(error.errno, f"{message} Nothing that was saved before has changed.") from error
    finally:
        draft.unlink(missing_ok=True)
