"""What transformers knows of a forward but does not hand to the mask function, read from the frames that called it.

Under the bare `attn_implementation` name, only the mask function runs before the layers, and it is not given the model.
"""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch._dynamo.comptime import ComptimeContext, comptime

from .compat import CACHES

_PACKAGES = ("transformers.", f"{__package__}.")
_FOUND = ("cache", "blocks", "positions", "keywords", "passed_args", "passed_keywords")
_Frame = tuple[dict[str, Any], Collection[str], Callable[[str], Any]]  # its globals, its locals' names, their reader


def forward_call() -> tuple[Any, dict[str, Any] | None]:
    """The cache, and the model's extra keywords with the `position_ids` that its caller gave. None if not found."""
    cache = blocks = positions = keywords = passed_args = passed_keywords = None
    if torch.compiler.is_dynamo_compiling():
        comptime(_assign_from_traced_frames)
    else:
        found = _search(_frames(sys._getframe(2)))
        cache, blocks, positions, keywords, passed_args, passed_keywords = map(found.get, _FOUND)
    if keywords is None or positions is None or positions.ndim != 2:
        return cache, None
    if passed_keywords is not None and passed_keywords.get("position_ids") is None and len(passed_args or ()) < 2:
        positions = None  # the model counted them itself
    return cache, {**keywords, "position_ids": positions, "block_sequence_ids": blocks}


def _search(frames: Iterable[_Frame]) -> dict[str, Any]:
    """Goes outwards: the mask's builder, the model's method, and the decorator that has that method's call as made."""
    found: dict[str, Any] = {}
    for space, names, read in frames:
        if not space.get("__name__", "").startswith(_PACKAGES):
            break
        for name in reversed(CACHES):
            if name in names and "cache" not in found:
                found["cache"] = read(name)
        if "block_sequence_ids" in names and "blocks" not in found:
            found["blocks"] = read("block_sequence_ids")
        if "self" not in names:
            continue
        if "kwargs" in names and "keywords" not in found and "position_ids" in names:
            found |= {"positions": read("position_ids"), "keywords": read("kwargs")}
            continue
        if "kwargs" in names and "args" in names:
            found |= {"passed_args": read("args"), "passed_keywords": read("kwargs")}
        break
    return found


def _frames(frame: FrameType | None) -> Iterator[_Frame]:
    while frame is not None:
        names = frame.f_locals
        yield frame.f_globals, names, names.__getitem__
        frame = frame.f_back


def _assign_from_traced_frames(context: ComptimeContext) -> None:
    """Sets `forward_call`'s locals. Dynamo cannot trace `sys._getframe`, but keeps frames of its own."""
    own: Any = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()

    def frames() -> Iterator[_Frame]:
        frame, level = own.parent, 1

        def read(name: str) -> Any:
            return context.get_local(name, stacklevel=level)._i_will_not_complain_if_bc_breaks_VariableTracker()

        while frame is not None:
            yield frame.f_globals, frame.symbolic_locals, read
            frame, level = frame.parent, level + 1

    own.symbolic_locals.update(_search(frames()))
