"""What one launch did, and the least time an H100 could take over it."""

import math
from array import array
from collections import Counter
from functools import cached_property
from typing import NamedTuple

from . import sass

SECTOR = 32

# Measured on an H100 SXM.
DRAM_BYTES_PER_S = 3.0e12
WGMMA_BF16_FLOPS = 798e12

# Assumed.
H100_SMS = 132
CLOCK_HZ = 1.98e9
L2_BYTES_PER_S = 5.5e12
MMA_SYNC_BF16_FLOPS = 660e12
TENSOR_SPEEDUP = {"f16": 1, "bf16": 1, "tf32": 0.5, "f64": 0.1, "e4m3": 2, "e5m2": 2, "s8": 2, "u8": 2}
WARP_INSTRUCTIONS_PER_SM_CLOCK = {"float": 4, "integer": 2, "special": 0.5, "convert": 2, "shuffle": 1}
ISSUES_PER_SM_CLOCK = 4
WAVEFRONTS_PER_SM_CLOCK = 1


class Instruction(NamedTuple):
    """One PTX instruction's totals over a launch."""

    opcode: str
    unit: str
    ptx_line: int
    source: str
    executed: int
    bank_conflicts: int
    flops: int


def _tensor_kind(opcode: str) -> str:
    parts = opcode.split(".")
    _, operand, *_ = (part for part in parts if part in TENSOR_SPEEDUP or part in ("f32", "s32"))
    return f"{'wgmma' if parts[0] == 'wgmma' else 'mma.sync'}.{operand}"


class Launch:
    """The counts of one launch. Print it for a table."""

    def __init__(self, kernel, grid, block, shared_bytes, ctas_per_sm, report, seconds) -> None:
        self.name, self.ptx = kernel.name, kernel.module.ptx
        self.grid, self.block, self.dependent = grid, block, False
        self.registers, self.spills = kernel.registers, kernel.spills
        self.shared_bytes, self.ctas_per_sm = shared_bytes, ctas_per_sm
        self.simulation_seconds = seconds
        self.read_bytes, self.written_bytes, self.atomic_bytes = (SECTOR * n for n in report["sectors"])
        self.read_bytes_by_cta = array("Q", (SECTOR * n for n in report["read_by_cta"]))
        self.unique_read_bytes, self.unique_written_bytes = (SECTOR * n for n in report["unique"])
        self.wavefronts = dict(zip(("ld/st", "wgmma", "tma"), report["wavefronts"], strict=False))
        self._kernel, self._by_op = kernel, [array("Q", column) for column in report["by_op"]]

    @property
    def wgmma_serialised(self) -> str:
        return self._kernel.wgmma_serialised

    @property
    def profile(self) -> list[Instruction]:
        rows = (Instruction(*op, *totals) for op, *totals in zip(self._kernel.ops, *self._by_op, strict=False))
        return [row for row in rows if row.executed and row.unit != "hidden"]

    @cached_property
    def sass_loops(self) -> list[list[sass.SassInstruction]]:
        return sass.loops(self._kernel.cubin, {op.ptx_line: op.executed for op in self.profile})

    @cached_property
    def instructions(self) -> Counter:
        return self.by("unit")

    @cached_property
    def bank_conflicts(self) -> int:
        return self.by("unit", "bank_conflicts").total()

    @cached_property
    def flops(self) -> Counter:
        kinds = Counter()
        for opcode, flops in self.by("opcode", "flops").items():
            kinds[_tensor_kind(opcode)] += flops
        return kinds

    def by(self, key: str, count: str = "executed") -> Counter:
        """Sum one field of `profile` by another, as in by("source", "bank_conflicts").most_common(5)."""
        totals = Counter()
        for op in self.profile:
            totals[getattr(op, key)] += getattr(op, count)
        return +totals

    @property
    def h100_bounds(self) -> dict[str, float]:
        """Seconds that each resource of an H100 would be busy at its peak rate. Bounds, not timings."""
        sms = min(H100_SMS, math.prod(self.grid))
        clocks = sms * CLOCK_HZ
        tensor = 0.0
        for kind, flops in self.flops.items():
            peak = WGMMA_BF16_FLOPS if kind.startswith("wgmma") else MMA_SYNC_BF16_FLOPS
            tensor += flops / (peak * TENSOR_SPEEDUP[kind.rsplit(".", 1)[1]] * sms / H100_SMS)
        issued = self.instructions.total() - self.instructions["move"]
        return {
            "dram": (self.unique_read_bytes + self.unique_written_bytes) / DRAM_BYTES_PER_S,
            "l2": (self.read_bytes + self.written_bytes + self.atomic_bytes) / L2_BYTES_PER_S,
            "tensor": tensor,
            "shared": sum(self.wavefronts.values()) / (WAVEFRONTS_PER_SM_CLOCK * clocks),
            **{unit: self.instructions[unit] / (n * clocks) for unit, n in WARP_INSTRUCTIONS_PER_SM_CLOCK.items()},
            "issue": issued / (ISSUES_PER_SM_CLOCK * clocks),
        }

    def __repr__(self) -> str:
        return f"<Launch {self.name} grid={self.grid} block={self.block}>"

    def __str__(self) -> str:
        def listed(values: dict) -> str:
            return ", ".join(f"{name} {value:,}" for name, value in values.items() if value) or "none"

        bounds = sorted(self.h100_bounds.items(), key=lambda item: -item[1])
        rows = {
            "resources": f"{self.registers} registers, {self.spills} spills, {self.shared_bytes:,} shared bytes, "
            f"{self.ctas_per_sm} CTAs per SM",
            "requested bytes (L2)": listed(
                {"read": self.read_bytes, "written": self.written_bytes, "atomic": self.atomic_bytes}
            ),
            "unique bytes (DRAM)": listed({"read": self.unique_read_bytes, "written": self.unique_written_bytes}),
            "tensor FLOPs": listed(self.flops),
            "warp instructions": listed(dict(self.instructions.most_common())),
            "shared wavefronts": f"{listed(self.wavefronts)} ({self.bank_conflicts:,} from bank conflicts)",
            "H100 bound, not a timing": ", ".join(f"{name} {1e6 * s:.3g} us" for name, s in bounds if s),
        }
        if self.wgmma_serialised:
            rows["ptxas serialises wgmma"] = self.wgmma_serialised
        title = f"{self.name}  grid={self.grid} block={self.block}"
        return "\n".join([title, *(f"  {label:<26}{text}" for label, text in rows.items())])
