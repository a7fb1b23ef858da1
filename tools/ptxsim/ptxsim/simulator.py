"""The simulated device: launch limits, registered memory and the record of launches."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator

from . import native
from .counts import Launch
from .errors import LaunchError
from .targets import TARGETS, Target

Regions = dict[tuple[int, int], str]
IDLE_LIMIT = 50_000_000


def storage_bounds(tensor) -> tuple[int, int]:
    while not hasattr(tensor, "untyped_storage"):  # triton.reinterpret wraps the tensor.
        tensor = tensor.base
    if tensor.device.type != "cpu":
        raise LaunchError(f"the simulator takes CPU tensors, not tensors on {tensor.device}")
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


@dataclasses.dataclass
class Simulator:
    """What `device` yields. Its options may be changed between launches."""

    target: Target
    seed: int | None = None
    early: bool = False
    hazards: bool = True
    idle_limit: int = IDLE_LIMIT
    until_wait: bool = False
    launches: list[Launch] = dataclasses.field(default_factory=list)
    unreported: list[BaseException] = dataclasses.field(default_factory=list, repr=False)
    # The storages whose `data_ptr` was asked for, each with a weak reference and a label.
    seen: dict = dataclasses.field(default_factory=dict, repr=False)
    _registered: list = dataclasses.field(default_factory=list, repr=False)

    def register(self, *tensors) -> None:
        """Let every later launch access these tensors' storages, and keep them alive."""
        self._registered.extend(tensors)

    def synchronize(self) -> None:
        """Raise the first error that CUDA host code was handed and did not report, if there is one."""
        if self.unreported:
            error = self.unreported[0]
            self.unreported.clear()
            raise error

    def table(self) -> str:
        return "\n".join(map(str, self.launches))

    def seen_regions(self) -> Regions:
        self.seen = {bounds: entry for bounds, entry in self.seen.items() if not entry[0].expired()}
        return {bounds: name for bounds, (_, name) in self.seen.items()}

    def registered_regions(self) -> Regions:
        return {storage_bounds(tensor): f"registered tensor {i}" for i, tensor in enumerate(self._registered)}

    def launch(self, kernel, grid, block, dynamic_shared, params, regions, cooperative, trust_ptxas=False) -> None:
        kernel = kernel.until_wait if self.until_wait else kernel
        shared = kernel.static_shared + dynamic_shared
        self._check_limits(kernel, grid, block, shared)
        ctas_per_sm = self.target.occupancy(math.prod(block), kernel.registers, shared)
        resident = ctas_per_sm * self.target.sm_count
        if cooperative and math.prod(grid) > resident:
            raise LaunchError(f"{kernel.name}: a cooperative grid {grid} exceeds the {resident} CTAs that fit at once")
        options = native.Options(
            grid=grid,
            block=block,
            dynamic_shared=dynamic_shared,
            registers=kernel.registers,
            sm_count=self.target.sm_count,
            resident_ctas=resident,
            shuffle=self.seed is not None,
            early=self.early,
            hazards=self.hazards,
            seed=self.seed or 0,
            idle_limit=self.idle_limit,
        )
        if trust_ptxas:
            options.wgmma_is_serialised = native.Question(lambda: bool(kernel.wgmma_serialised))
        start = time.perf_counter()
        report = kernel.run(options, params, self.registered_regions() | regions)
        self.launches.append(Launch(kernel, grid, block, shared, ctas_per_sm, report, time.perf_counter() - start))

    def _check_limits(self, kernel, grid, block, shared) -> None:
        def require(condition: bool, problem: str) -> None:
            if not condition:
                raise LaunchError(f"{kernel.name}: {problem}")

        for what, sizes, limits in (("grid", grid, (2**31 - 1, 65535, 65535)), ("block", block, (1024, 1024, 64))):
            require(
                all(1 <= n <= top for n, top in zip(sizes, limits, strict=False)),
                f"{what} {sizes} is outside 1 to {limits}",
            )
        threads = min(self.target.max_threads(kernel.registers), kernel.max_threads or 1024)
        require(math.prod(block) <= threads, f"block {block} exceeds the {threads} threads this kernel can have")
        require(kernel.required_threads in (block, (0, 0, 0)), f"the block must be {kernel.required_threads}")
        limit = self.target.shared_per_cta
        require(shared <= limit, f"{shared} bytes of shared memory exceed the limit of {limit}")


@contextlib.contextmanager
def device(
    arch: str = "sm_90",
    *,
    sm_count: int | None = None,
    seed: int | None = None,
    early: bool = False,
    hazards: bool = True,
    idle_limit: int = IDLE_LIMIT,
) -> Iterator[Simulator]:
    """Run the Triton, Gluon and CUDA kernels launched inside the block on the CPU.

    Args:
        arch: sm_80, sm_86, sm_89, sm_90 or sm_120.
        sm_count: Overrides the number of SMs reported, to keep persistent kernels small.
        seed: Shuffles the order of CTAs and the turns of warps. With None, both run in order.
        early: Asynchronous operations take effect when issued, instead of when waited for.
        hazards: Raise `Hazard` for races on shared memory and on wgmma registers.
        idle_limit: Warp instructions without touching new global memory that count as a livelock.
    """
    from . import cuda, triton_driver

    if arch not in TARGETS:
        raise ValueError(f"arch must be one of {', '.join(TARGETS)}, not {arch!r}")
    target = TARGETS[arch]
    if sm_count is not None:
        if sm_count < 1:
            raise ValueError(f"sm_count must be positive, not {sm_count}")
        target = dataclasses.replace(target, sm_count=sm_count)
    sim = Simulator(target, seed, early, hazards, idle_limit)
    with triton_driver.installed(sim), cuda.installed(sim):
        try:
            yield sim
        finally:
            sim.synchronize()
