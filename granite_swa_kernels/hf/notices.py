"""Tells a GPU user, once, why a fast path was skipped."""

import torch
from transformers import logging

_logger = logging.get_logger("transformers.granite_swa_kernels")  # under transformers' handler and verbosity


@torch.compiler.assume_constant_result  # it runs while a graph is traced, and is no part of that graph
def say_once(message: str) -> None:
    _logger.warning_once(f"granite_swa_kernels: {message}")
