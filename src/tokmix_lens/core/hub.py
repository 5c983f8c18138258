"""Fetch a saved object from the Hugging Face Hub."""

import glob
import os
import re
from pathlib import Path

from tokmix_lens.core.saving import MANIFEST

_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/[\w+-][\w.+-]*)*)/?")


def located(path: str | os.PathLike[str], revision: str | None) -> Path:
    """A local path as it is; for `owner/name` or `owner/name/folder`, the copy in the Hub's cache.

    Only a string whose first part is not a local folder counts as an id, so a mistyped path is not sent out.
    """
    match = _ID.fullmatch(path) if isinstance(path, str) else None
    if match is None or os.path.exists(match[1].partition("/")[0]):
        if revision is not None:
            raise ValueError(
                f"revision= is for a Hub id such as 'owner/name', but {path} is a local path. Drop it."
            )
        return Path(path).expanduser()
    import huggingface_hub

    repo, inner = match[1], match[2].lstrip("/")
    names = (MANIFEST, "tensors-*.safetensors", "shard-*.safetensors")
    is_file = inner.lower().endswith(".gguf")
    escaped = glob.escape(inner)
    patterns = [escaped] if is_file else [f"{escaped}/{name}".lstrip("/") for name in names]
    try:
        snapshot = huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=patterns)
    except Exception as error:  # It raises its own and its HTTP client's errors.
        raise FileNotFoundError(
            f"There is nothing at {path} here, and the Hugging Face Hub did not give {repo!r} "
            f"({type(error).__name__}). Check the name and, for a private repository, that you are logged in."
        ) from error
    local = Path(snapshot) / inner
    if not (local if is_file else local / MANIFEST).exists():
        raise FileNotFoundError(
            f"The Hub's {repo!r} has no {inner if is_file else Path(inner) / MANIFEST}. Name the folder that "
            f"save() wrote, or a control vector, as in '{repo}/joy' or '{repo}/joy.gguf'."
        )
    return local
