"""Counts what each rank of a context-parallel layer sends, computes and holds.

    torchrun --standalone --nproc-per-node 4 -m bench.distributed

It runs on CPUs under gloo. Nothing is timed. "Sent" leaves out the check's few hundred bytes, "Work" is what the ops
report to `FlopCounterMode`, "Kept" is what autograd holds between the passes, and "Peak" includes the inputs, the
gradients, the messages and the `eager` backend's scratch space.
"""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from granite_swa_kernels.distributed import Sharding, context_parallel_attention

from . import memory
from .__main__ import positive
from .cases import MODELS, Model
from .timing import Fields

WINDOW = 128
DTYPE = torch.bfloat16
SHARDINGS = ("contiguous", "balanced")


@contextlib.contextmanager
def posted_batches() -> Iterator[list[list[dist.P2POp]]]:
    """Every batch of messages that this rank hands to torch.distributed."""
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as post:
        batches: list[list[dist.P2POp]] = []
        yield batches
        batches += [call.args[0] for call in post.call_args_list]


def sharding_of(kind: str, tokens: int, ranks: int) -> Sharding:
    return (Sharding.balanced if kind == "balanced" else Sharding.even)(tokens, ranks)


def count(model: Model, sharding: Sharding, window: int | None, group: dist.ProcessGroup) -> Fields:
    """One layer, forward and backward, as it runs. Each figure is a list with an entry for each rank."""

    def forward() -> torch.Tensor:
        shapes = [(1, sharding.length(group.rank()), n, model.dim) for n in (model.heads, *[model.kv_heads] * 2)]
        q, k, v, sinks = (torch.randn(x, dtype=DTYPE, requires_grad=True) for x in (*shapes, (model.heads,)))
        out: torch.Tensor = context_parallel_attention(q, k, v, sinks, window=window, group=group, sharding=sharding)
        return out

    kept: dict[int, int] = {}

    def keep(x: torch.Tensor) -> torch.Tensor:
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with posted_batches() as batches, FlopCounterMode(display=False) as flops:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            out = forward()
        out.sum().backward()
    own = {
        "bytes_sent": sum(x.tensor.nbytes for batch in batches for x in batch if x.op is dist.isend),
        "flops": flops.get_total_flops(),
        "bytes_kept": sum(kept.values()),
        **memory.peak(lambda: forward().sum().backward(), "cpu"),
    }
    gathered: list[Any] = [None] * group.size()
    dist.all_gather_object(gathered, own, group)
    return {name: [figures[name] for figures in gathered] for name in own}


def table(rows: Sequence[Fields]) -> str:
    header = ["Layer", "Ranks", "Tokens", "Sharding", "Sent, MB", "Work, GFLOP", "Work over the mean"]
    header += ["Kept, MB", "Peak, MB"]
    lines = ["| " + " | ".join(header) + " |", "|---" * len(header) + "|"]
    for row in rows:
        most = max(row["flops"])
        cells = ["Window" if row["window"] else "Full", row["ranks"], f"{row['tokens']:,}", row["sharding"]]
        cells += [f"{max(row['bytes_sent']) / 1e6:,.2f}", f"{most / 1e9:,.1f}"]
        cells += [f"{most * row['ranks'] / sum(row['flops']):.3f}"]
        cells += [f"{max(row['bytes_kept']) / 1e6:.1f}", f"{max(row['peak_mb']):.0f}"]
        lines.append("| " + " | ".join(map(str, cells)) + " |")
    return "\n".join(lines)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="bench.distributed", description=__doc__)
    parser.add_argument("--tokens", type=positive, default=4096, help="default: %(default)s")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also save every rank's figures as JSON")
    args = parser.parse_args(arguments)
    if "WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun")
    dist.init_process_group("gloo")
    model, world = MODELS["2b"], dist.get_world_size()
    groups: dict[int, Any] = {
        n: dist.new_group(list(range(n))) for n in sorted({n for n in (1, 2, 4, world) if n <= world})
    }

    counted = [
        {"window": window, "ranks": ranks, "tokens": args.tokens, "sharding": kind}
        | count(model, sharding_of(kind, args.tokens, ranks), window, groups[ranks])
        for window in (WINDOW, None)
        for ranks in groups
        if dist.get_rank() < ranks
        for kind in SHARDINGS[:ranks]
    ]
    if dist.get_rank() == 0:
        figures = {
            "command": f"torchrun --standalone --nproc-per-node {world} -m bench.distributed --tokens {args.tokens}",
            "torch": str(torch.__version__),
            "counted": counted,
        }
        print(f"Counted, on the busiest rank:\n\n{table(counted)}")
        if args.output:
            args.output.parent.mkdir(parents=True, exist_ok=True)
            args.output.write_text(json.dumps(figures).replace("{", "\n{").lstrip() + "\n")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
