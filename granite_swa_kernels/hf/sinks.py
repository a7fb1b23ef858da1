"""Finds the sinks of a model that PEFT may have wrapped."""

from typing import Any

from torch import Tensor, nn

# Attributes of an attention module: its sinks before `train_sinks`, and those that an adapter brought, not yet rounded.
UNTRAINED, LOADED = "_untrained_sinks", "_loaded_sinks"


def with_sinks(model: nn.Module) -> dict[str, Any]:
    return {name: x for name, x in model.named_modules() if "sinks" in x._parameters and not is_pefts(name)}


def with_trained_sinks(model: nn.Module) -> list[Any]:
    return [x for x in with_sinks(model).values() if hasattr(x, UNTRAINED)]


def is_pefts(name: str) -> bool:
    """PEFT itself trains and saves the copies of `modules_to_save`, and keeps their originals frozen."""
    return "modules_to_save" in name or "original_module" in name


def whole_on_host(x: Any) -> Tensor:
    """Under FSDP2 or tensor parallelism, every rank takes part in this."""
    whole: Tensor = x.full_tensor() if hasattr(x, "full_tensor") else x
    return whole.detach().to("cpu", copy=True)
