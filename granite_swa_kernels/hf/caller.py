"""Two arguments of a forward that transformers hands to every layer, but not to the mask function."""

import sys
from types import FrameType
from typing import Any


def forward_arguments() -> dict[str, Any]:
    """The `position_ids` and extra keywords of the transformers model that is building its masks, or else nothing.

    Under the bare `attn_implementation` name, only the mask function runs before the layers, and it is not given the
    model. So they are read from the frames that called it. Without them, the first layer looks for packing instead.
    """
    frame: FrameType | None = sys._getframe(2)
    positions = None
    while frame is not None and frame.f_globals.get("__name__", "").startswith("transformers."):
        names = frame.f_locals
        positions = names.get("position_ids") if positions is None else positions
        if "self" in names:
            usable = positions is not None and positions.ndim == 2
            return {**names.get("kwargs", {}), "position_ids": positions} if usable else {}
        frame = frame.f_back
    return {}
