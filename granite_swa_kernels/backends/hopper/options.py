"""The Hopper kernels' options, and those that `tune` may choose."""

from collections.abc import Callable
from typing import NamedTuple

from ..declaration import Kernel, Options, ProblemClass, grid


class WindowForward(NamedTuple):
    STAGES: int  # of q
    KEY_STAGES: int


class WindowBackward(NamedTuple):
    STAGES: int  # of q and dO
    KEY_STAGES: int
    IN_REGISTERS: bool  # whether q and dO are read once for all tiles of keys
    OVERLAP: bool = False  # whether the softmax starts while the last tile of keys is being multiplied
    SPREAD: bool = False  # whether the dK/dV consumers give dQ; only at head dim 128


class FullForward(NamedTuple):
    CONSUMERS: int
    STAGES: int  # of K and V
    OVERLAP: bool  # whether the softmax is kept ahead of the wait for the last tile's product with V
    TURNS: bool  # whether the consumers start their matmuls in turn
    Q_IN_REGISTERS: bool


class FullBackward(NamedTuple):
    STAGES: int  # of q and dO
    DS_STAGES: int
    OVERLAP: bool  # whether dV's matmul runs while dS is computed


def _of(work: str, d128: list[Options], d64: list[Options]) -> Callable[[ProblemClass], list[Options]]:
    return lambda kind: [] if kind.work != work else d128 if kind.dim == 128 else d64


_BOTH = [False, True]
_WINDOW_FORWARD = _of(
    "window",
    [WindowForward(4, 4), WindowForward(2, 4), WindowForward(2, 5)],
    grid(WindowForward, STAGES=[4, 8], KEY_STAGES=[8]),
)
_WINDOW_BACKWARD = _of(
    "window",
    grid(WindowBackward, STAGES=[2], KEY_STAGES=[6], IN_REGISTERS=_BOTH)
    + [WindowBackward(2, 6, True, OVERLAP=True, SPREAD=spread) for spread in _BOTH],
    grid(WindowBackward, STAGES=[4], KEY_STAGES=[8, 6], IN_REGISTERS=_BOTH)
    + [WindowBackward(4, 8, True, OVERLAP=True)],
)
_FULL_FORWARD = _of(
    "full",
    grid(FullForward, CONSUMERS=[2], STAGES=[2], OVERLAP=[True, False], TURNS=_BOTH, Q_IN_REGISTERS=_BOTH)
    + grid(FullForward, CONSUMERS=[3], STAGES=[2], OVERLAP=[True], TURNS=_BOTH, Q_IN_REGISTERS=[False]),
    grid(FullForward, CONSUMERS=[2, 3], STAGES=[3], OVERLAP=[True], TURNS=_BOTH, Q_IN_REGISTERS=[False]),
)
_FULL_BACKWARD = _of(
    "full",
    [FullBackward(*stages, overlap) for stages in ((3, 2), (2, 3)) for overlap in _BOTH],
    grid(FullBackward, STAGES=[4], DS_STAGES=[2, 4], OVERLAP=_BOTH),
)

WINDOW_FORWARD = Kernel("hopper.forward", "forward", WindowForward, _WINDOW_FORWARD)
WINDOW_BACKWARD = Kernel("hopper.backward", "backward", WindowBackward, _WINDOW_BACKWARD)
FULL_FORWARD = Kernel("hopper.forward", "forward", FullForward, _FULL_FORWARD)
FULL_BACKWARD = Kernel("hopper.dkv", "backward", FullBackward, _FULL_BACKWARD)
KERNELS = WINDOW_FORWARD, WINDOW_BACKWARD, FULL_FORWARD, FULL_BACKWARD
