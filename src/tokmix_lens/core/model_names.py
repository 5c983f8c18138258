"""A model's name as it may be written to a file that users share."""

import re
from pathlib import Path

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_IN_HUB_CACHE = re.compile(r"models--([^/\\]+)[/\\]snapshots[/\\]")


def shareable_name(name: str) -> str:
    """A Hub id as it is. A local folder, of any system, becomes `(local)/` and the folder's own name."""
    if cached := _IN_HUB_CACHE.search(name):
        return cached[1].replace("--", "/")
    if not name or (is_hub_id(name) and not any(Path(name).glob("*config.json"))):
        return name
    return f"(local)/{last_name(name)}"


def is_hub_id(name: str) -> bool:
    """Whether a name has the form of a Hub id."""
    return bool(_HUB_ID.fullmatch(name))


def last_name(path: str) -> str:
    """The last part of a path, with either system's separators."""
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]
