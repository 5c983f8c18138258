"""Start a forward pass at a site, from a stream that is already known."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from tokmix_lens.core.site import Site
from tokmix_lens.hooks.hook import Stream, with_stream
from tokmix_lens.models.batches import pad, read_sites
from tokmix_lens.models.hook_registry import attached_hooks_aside
from tokmix_lens.models.hosts.base import Host
from tokmix_lens.models.threads import only_in_this_thread, this_thread


class FromSite:
    """Runs one model from any site on. The blocks below it pass the stream along and compute nothing."""

    def __init__(self, host: Host) -> None:
        self._host, self._outputs = host, []  # type: ignore[var-annotated]
        note = only_in_this_thread(lambda _, __, output: self._outputs.append(output))
        with ExitStack() as stack, torch.no_grad(), attached_hooks_aside():
            for block in host.blocks:  # Some blocks return a tensor, and some a tuple.
                stack.enter_context(host.hook(block, note))
            read_sites(host, pad([[0, 0]], "right"), None, [host.n_layers - 1], lambda *_: None)

    @contextmanager
    def at(self, site: Site, stream: Stream) -> Iterator[None]:
        """Within this, this thread's passes go on from `site` with `stream`, whatever their tokens."""
        host = self._host
        skipped = 0 if site == "embed" else host.n_layers if site == "final" else int(site) + 1
        replay = partial(self._replay, this_thread(), stream)
        with ExitStack() as stack:
            for block in host.blocks[:skipped]:
                stack.enter_context(host.override(block, "forward", replay))
            if isinstance(site, str):
                stack.enter_context(host.tap(site, lambda given: stream.to(given)))
            else:  # After anyone's hooks on that block, which have acted on this stream once already.
                swap = only_in_this_thread(lambda _, __, output: with_stream(output, stream))
                stack.enter_context(host.hook(host.blocks[site], swap))
            yield

    def _replay(
        self, thread: int, stream: Stream, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if this_thread() != thread:
            return forward(*args, **kwargs)
        return with_stream(self._outputs[0] if self._outputs else None, stream)
