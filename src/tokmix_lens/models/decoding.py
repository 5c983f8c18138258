"""Token ids as the text that they spell."""

from typing import Any

from tokmix_lens.core.checks import is_integer
from tokmix_lens.models.hosts.base import Host


def decoded(host: Host, items: list[Any]) -> list[Any]:
    """Each list of ids as a string, so that it is split as its text would be. Other items stay."""
    if host.tokenizer is None:
        return items
    return [
        host.tokenizer.decode(item, skip_special_tokens=True) or item
        if isinstance(item, list | tuple) and item and is_integer(item[0])
        else item
        for item in items
    ]
