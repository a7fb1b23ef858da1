import logging
import threading
from types import SimpleNamespace

import pytest

from granite_swa_kernels.hf.generation import graph as capturing


@pytest.fixture
def graphs(monkeypatch):
    """Counts the captures and replays of `generate`."""
    counts, call = SimpleNamespace(captures=0, replays=0), capturing.Graph.__call__

    def counted(graph, function):
        before, result = graph.captured, call(graph, function)
        counts.captures += graph.captured and not before
        counts.replays += graph.captured
        return result

    monkeypatch.setattr(capturing.Graph, "__call__", counted)
    # Before torch 2.14, threads that pytest or an earlier test has left would keep every graph from being captured.
    left = set(threading.enumerate()) - {threading.current_thread()}
    monkeypatch.setattr(capturing, "threading", SimpleNamespace(enumerate=lambda: set(threading.enumerate()) - left))
    return counts


@pytest.fixture
def said():
    """What the package says through transformers' logger, as in a new process."""
    lines, handler, logger = [], logging.Handler(), logging.getLogger("transformers")
    handler.emit = lambda record: "granite_swa_kernels" in record.name and lines.append(record.getMessage())
    logging.Logger.warning_once.cache_clear()
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)
