"""verl has no CPU platform. This adds one through its plugin interface; the trainer and engine are verl's own."""

from types import SimpleNamespace

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform

COUNTERS = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved", "empty_cache")


class CPU(PlatformCUDA):
    device_name = "cpu"
    device_module = SimpleNamespace(
        **vars(torch.cpu),
        **dict.fromkeys(COUNTERS, lambda *args: 0),
        mem_get_info=lambda: (0, 0),
        get_device_name=lambda: "CPU",
        get_rng_state=torch.get_rng_state,
    )

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"


set_platform(CPU())
# verl would ask for the backends "cpu:gloo,cpu:gloo".
join = torch.distributed.init_process_group
torch.distributed.init_process_group = lambda backend, **options: join("gloo", **options)
