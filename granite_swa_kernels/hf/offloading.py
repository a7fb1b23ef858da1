"""Orders the two streams of an offloaded cache.

A layer is copied to the host on the stream that computes, and back on the cache's `prefetch_stream`. transformers 5.17
does not make the second wait for the first. Later releases do, but only for the default stream and only inside
`update`, so beam search reorders a layer that is still arriving.
"""

from typing import Any

import torch


def offloaded(cache: Any) -> Any:
    """The cache if it is offloaded, or else None."""
    return cache if getattr(cache, "offloading", False) else None


@torch.compiler.disable
def join(cache: Any, device: torch.device) -> None:
    """Each stream waits for what the other has so far, and the host for neither.

    After a layer's attention, this still lets the next layer arrive during that attention and this layer's copy out.
    """
    current = torch.cuda.current_stream(device)
    cache.prefetch_stream.wait_stream(current)
    if len(cache.layers) == 1:  # `update` would fetch it and read it with no wait between
        cache.prefetch(0, False)
    current.wait_stream(cache.prefetch_stream)
