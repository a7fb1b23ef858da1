"""Small cases, and an implementation that a test can alter."""

from bench.cases import Case, Model
from bench.implementations import IMPLEMENTATIONS, Implementation, libraries

TINY = Model("tiny", 4, 2, 16, layers=2, full_layers=1, mlp=32, vocabulary=64)


def case(layout="dense", window=32, kind="time", length=200):
    return Case(kind, TINY, layout, 3, length, window, "cpu")


def measure(work, implementation, pass_):
    return work.measure(IMPLEMENTATIONS.get(implementation, implementation), pass_, 1)


def altered(change):
    def build(case):
        attend = libraries.ours(case, "eager")
        return lambda *inputs: change(attend, *inputs)

    return Implementation("altered", "peer", build, compiles=False)
