"""The eager passes read tensors' contents, so each is one step of a plan."""

from typing import Any

from ..recording import step
from . import cache, passes, projection
from .rope import rotate


def forward(*arguments: Any) -> None:
    step(passes.forward, *arguments)


def backward(*arguments: Any) -> None:
    step(passes.backward, *arguments)


def kvcache(*arguments: Any) -> None:
    step(cache.kvcache, *arguments)


def rope(*arguments: Any) -> None:
    step(rotate, *arguments)


def project(*arguments: Any) -> None:
    step(projection.project, *arguments)
