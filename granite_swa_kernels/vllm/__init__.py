"""The vLLM plugin. Every vLLM process calls `register`; only one that chooses the backend imports `backend.py`."""

import logging
from typing import Any

NAME = "GRANITE_SWA"


def register() -> Any:
    """Adds the name to vLLM's backends and returns its member, or None under a release that takes no new names."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:
        return None
    if hasattr(AttentionBackendEnum, "register") and not hasattr(AttentionBackendEnum, NAME):
        # vLLM would announce it on standard output, to those who never use it too.
        logger = logging.getLogger(register_backend.__module__)
        disabled, logger.disabled = logger.disabled, True
        register_backend(NAME, f"{__name__}.backend.GraniteSWABackend")
        logger.disabled = disabled
        # `vllm serve` spawns processes that unpickle the configuration before they load the plugins.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda protocol: (register, ())
    return getattr(AttentionBackendEnum, NAME, None)
