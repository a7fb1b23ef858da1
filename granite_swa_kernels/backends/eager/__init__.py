"""Attention in PyTorch ops, block by block, in memory linear in length. It runs everything, on any device.

It reads lengths, offsets and the dropout seed on the host, so on a GPU those wait for the device.
"""

from ..declaration import Backend

BACKEND = Backend(
    "eager", passes=("forward", "backward", "kvcache", "rope", "project"), architectures=None, batch_invariant=True
)
