"""What the ranks send, compute and hold, and the order of their messages."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from bench import distributed as bench
from bench.cases import MODELS, Model
from granite_swa_kernels.backends import plans
from granite_swa_kernels.backends.eager import passes
from granite_swa_kernels.distributed import Sharding, exchange
from granite_swa_kernels.distributed.full import full_steps
from granite_swa_kernels.distributed.window import window_routes

from . import ranks
from .test_context_attention import run_shard, small_call

ROOT = Path(__file__).parents[2]
MODEL = Model("small", 4, 2, 64, layers=1, full_layers=1)
TOKEN_BYTES = 2 * 2 * 64 * 2


def arithmetic(model, sharding, window):
    """`bench.count`'s bytes and work, from the routes and the number of scores, without running anything."""
    token_bytes = 2 * model.kv_heads * model.dim * bench.DTYPE.itemsize
    sent, work = [], []
    for rank, chunks in enumerate(sharding.chunks):
        if window is None:  # The backward pass fetches the keys again.
            plan, fetches = [step.routes for step in full_steps(sharding, rank)], 2
        else:
            plan, fetches = [window_routes(sharding, rank, window - 1)], 1
        routes = [route for step in plan for route in step.owed * fetches + step.needed]
        sent.append(token_bytes * sum(len(route.keys) for route in routes if route.peer != rank))
        scores = sum(int(torch.arange(x.start + 1, x.stop + 1).clamp(max=window or x.stop).sum()) for x in chunks)
        work.append(14 * model.dim * model.heads * scores)
    return {"bytes_sent": sent, "flops": work}


def counts():
    size, rank, world = dist.get_world_size(), dist.get_rank(), dist.group.WORLD
    found = {}
    for window, tokens in ((16, 256), (16, 1024), (None, 1024)):
        for kind in bench.SHARDINGS:
            sharding = bench.sharding_of(kind, tokens, size)
            found[window, tokens, kind] = figures = bench.count(MODEL, sharding, window, world)
            assert arithmetic(MODEL, sharding, window).items() <= figures.items()

    for kind in bench.SHARDINGS:
        assert found[16, 256, kind]["bytes_sent"] == found[16, 1024, kind]["bytes_sent"]
    # 15 keys forward to the next rank, and their gradients back to the one before.
    neighbours = (rank > 0) + (rank < size - 1)
    assert found[16, 1024, "contiguous"]["bytes_sent"][rank] == neighbours * 15 * TOKEN_BYTES
    # Its own keys twice to each later rank, and gradients once to each earlier one. That leaves nothing for q.
    shards = 2 * (size - 1 - rank) + rank
    assert found[None, 1024, "contiguous"]["bytes_sent"][rank] == shards * 1024 // size * TOKEN_BYTES

    balanced = found[None, 1024, "balanced"]
    assert max(balanced["flops"]) <= 1.001 * sum(balanced["flops"]) / size
    alone = bench.count(MODEL, Sharding.balanced(1024 // size, 1), None, dist.new_subgroups(1)[0])
    assert balanced["bytes_kept"] == alone["bytes_kept"] * size


@pytest.mark.parametrize("size", [2, 4])
def test_counts(size):
    ranks.run(size, counts)


def peaks():
    """With one shard length, twice the ranks hold no more. With 2 ranks there are fewer buffers."""
    found = []
    for size in (4, 8):
        group = dist.new_subgroups(size)[0]
        found.append(max(bench.count(MODEL, Sharding.balanced(256 * size, size), None, group)["peak_mb"]))
    assert 0 < found[1] <= 1.1 * found[0]


def test_peak_memory_depends_on_the_shard_alone():
    ranks.run(8, peaks)


def replay_as_nccl(queues):
    """A rank runs one batch at a time. A message moves only while both ends are at it, and pairs match in order."""
    while any(queues):
        for queue in queues:
            while queue and not queue[0]:
                queue.pop(0)
        moved = False
        for rank, queue in enumerate(queues):
            for message in list(queue[0]) if queue else ():
                sends, peer, content = message
                waiting = [x for x in queues[peer][0] if x[:2] == (False, rank)] if queues[peer] else []
                if sends and waiting:
                    assert waiting[0][2] == content
                    queue[0].remove(message)
                    queues[peer][0].remove(waiting[0])
                    moved = True
        assert moved or not any(queues), f"deadlock: {queues}"


def test_the_replay_finds_a_deadlock():
    with pytest.raises(AssertionError, match="deadlock"):  # Each sends in one batch, and receives in the next.
        replay_as_nccl([[[(True, peer, "k")], [(False, peer, "k")]] for peer in (1, 0)])


def orders():
    for sharding in (
        Sharding.balanced(61, 4),
        Sharding.balanced(61, 4, [0, 9, 11, 50, 61]),
        Sharding.contiguous([20, 3, 0, 38]),
        Sharding.contiguous([15, 15, 15, 16], [0, 30, 61]),
    ):
        with bench.posted_batches() as batches:
            for window in (None, 3, 25, None):
                run_shard(small_call(61, 1 if sharding.packed else 2, window=window), sharding)
        assert all(x.tensor.is_contiguous() and x.peer != dist.get_rank() for batch in batches for x in batch)
        queue = [[(x.op is dist.isend, x.peer, (x.tensor.shape, x.tensor.dtype)) for x in batch] for batch in batches]
        replay_as_nccl(ranks.gathered(queue))

    events = []

    def logged(owner, name, letter):
        function = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *arguments: events.append(letter) or function(*arguments))

    with (
        logged(dist, "batch_isend_irecv", "P"),
        logged(exchange.Exchange, "wait", "W"),
        logged(passes, "forward", "C"),
        logged(passes, "backward", "C"),
    ):
        plans.clear()
        run_shard(small_call(64), Sharding.balanced(64, 4))
    # Post, compute, wait. Only the last gradients travel with nothing to compute.
    assert "".join(events) == "PC WPC WPC WC  PC WPCP WPCWP WCWP W".replace(" ", ""), events


def test_messages_overlap_the_work_in_an_order_that_suits_nccl():
    ranks.run(4, orders)


def test_the_committed_counts_still_hold():
    figures = json.loads((ROOT / "bench" / "results" / "distributed" / "counts.json").read_text())
    assert "| Full | 4 | 4,096 | balanced | 15.73 | 75.2 | 1.000 |" in bench.table(figures["counted"])
    for row in figures["counted"]:
        sharding = bench.sharding_of(row["sharding"], row["tokens"], row["ranks"])
        assert arithmetic(MODELS["2b"], sharding, row["window"]).items() <= row.items()
