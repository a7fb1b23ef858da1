"""The fixture by which tests replay `generate`."""

import functools
from types import SimpleNamespace

import pytest
import torch

from granite_swa_kernels.hf import capture, obstacles

from .stand_in_cuda import Graph, StandInCuda


@pytest.fixture
def graphs(monkeypatch):
    """Makes `generate` replay, through real graphs on a GPU and stand-ins elsewhere. Counts what it does with them."""
    counts = SimpleNamespace(capture_end=0, replay=0, cuda=None)
    monkeypatch.setattr(capture, "_idle", functools.cache(capture._idle.__wrapped__))
    if not torch.cuda.is_available():
        counts.cuda = StandInCuda()
        monkeypatch.setattr(capture, "cuda", counts.cuda)
        monkeypatch.setattr(capture, "MARKS_GENERATOR", True)
        monkeypatch.setattr(obstacles, "of_device", lambda device, dtype: iter(()))

    def count(kind, name):
        def counted(graph, method=getattr(kind, name)):  # noqa: B008
            setattr(counts, name, getattr(counts, name) + 1)
            return method(graph)

        monkeypatch.setattr(kind, name, counted)

    for name in ("capture_end", "replay"):
        count(torch.cuda.CUDAGraph if counts.cuda is None else Graph, name)
    return counts
