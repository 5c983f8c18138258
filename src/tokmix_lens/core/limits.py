"""Sizes past which input is refused at once. Each is far above real use."""

TEXT_CHARACTERS = 10_000_000
CLASSES = 1_000
CODES = 2**24
MANIFEST_BYTES = 2**27


def check_limit(found: int, limit: int, what: str, remedy: str) -> None:
    """Refuse a size past its limit, with both figures."""
    if found > limit:
        raise ValueError(f"{what} is {found:,}, and the limit is {limit:,}. {remedy}")
