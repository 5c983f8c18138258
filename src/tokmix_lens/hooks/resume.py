"""Start a forward pass at a site, from a stream that is already known."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from tokmix_lens.core.site import Site
from tokmix_lens.hooks.batches import pad, read_sites
from tokmix_lens.hooks.hook import Stream, with_stream
from tokmix_lens.hooks.hosts.base import Host


class Resumer:
    """Runs one model from any site on. The blocks below it pass the stream along and compute nothing."""

    def __init__(self, host: Host) -> None:
        self._host, self._outputs = host, []  # type: ignore[var-annotated]
        with ExitStack() as stack, torch.no_grad():  # Some blocks return a tensor, and some a tuple.
            for block in host.blocks:
                stack.enter_context(block.register_forward_hook(lambda _, __, out: self._outputs.append(out)))
            read_sites(host, pad([[0, 0]], "right"), None, [host.n_layers - 1], lambda *_: None)

    @contextmanager
    def at(self, site: Site, stream: Stream) -> Iterator[None]:
        """Within this, a pass goes on from `site` with `stream`, whatever its tokens are."""
        host = self._host
        skipped = 0 if site == "embed" else host.n_layers if site == "final" else int(site) + 1
        with ExitStack() as stack:
            for block in host.blocks[:skipped]:
                stack.callback(host.override(block, "forward", partial(self._replay, stream)).remove)
            if isinstance(site, str):
                stack.enter_context(host.tap(site, lambda given: stream.to(given)))
            else:  # After anyone's hooks on that block, which have acted on this stream once already.
                last = host.blocks[site]
                stack.enter_context(last.register_forward_hook(lambda _, __, out: with_stream(out, stream)))
            yield

    def _replay(self, stream: Stream, *_: Any, **__: Any) -> Any:
        return with_stream(self._outputs[0] if self._outputs else None, stream)
