"""What only the hand-synchronised kernels need: any order of events, every variant, and their resources."""

import re
from importlib import import_module

import pytest
import torch

from granite_swa_kernels.backends import registry, tables
from granite_swa_kernels.backends.registry import choices
from tests.caches import cache_call
from tests.support import assert_identical, packed_call, random_call

from .test_tables import compiled
from .test_visibility import DENSE, MASKS, PACKED, PATHS

triton = pytest.importorskip("triton")
CLASSES = [f"{work}/d{dim}/16bit" for work in ("window", "full") for dim in (128, 64)]
SPREAD = f"{CLASSES[0]} spread"
VARIANTS = [
    (name, key, options)
    for name in CLASSES
    for key, values in choices(name, 90).items()
    for options in values
    if key.startswith("hopper.") and options != tables.shipped(90)[name][key]
]


@pytest.fixture
def name(request, monkeypatch):
    """A class. After it, "spread" asks for the window backward with both of its untimed options."""
    name, _, spread = request.param.partition(" ")
    if spread:
        entry = tables.table(90)[name]
        monkeypatch.setitem(entry, "hopper.backward", entry["hopper.backward"] | {"OVERLAP": True, "SPREAD": True})
    return name


@pytest.fixture
def hopper(kernels):
    if reason := registry.unavailable("hopper"):
        pytest.skip(reason)


def call_of(name, device, packed=False):
    """Several tiles for each block, with ragged ends."""
    work, dim, _ = name.split("/")
    options = {"dim": int(dim[1:]), "window": 128 if work == "window" else None}
    if packed:
        return packed_call(device, torch.bfloat16, [150, 1, 0, 259, 13], before=3, after=9, **options)
    return random_call(device, torch.bfloat16, (1, 421), **options)


def paged_call(name, device, context=100):
    work, dim, _ = name.split("/")
    options = {"dim": int(dim[1:]), "window": 128 if work == "window" else None, "page_size": 16, "padding": (0, 9)}
    return cache_call(device, torch.bfloat16, [0, 40, 7, 333, context], [150, 1, 0, 259, 70], **options)


@pytest.mark.parametrize("name", CLASSES)
def test_no_order_changes_a_result_on_pages(simulate, device, name):
    """On a full layer, each block has whole tiles and parts of the last sequence's."""
    call, sms = paged_call(name, device, 1100), 3 if name.startswith("window") else 16
    with simulate(sm_count=sms) as simulator:
        expected = call.verify("hopper")
    for seed, early in [(1, False), (2, True), (103, False), (104, True)]:
        with simulate(sm_count=sms, seed=seed, early=early):
            assert all(map(torch.equal, call.run("hopper"), expected))
    (forward,) = (launch for launch in simulator.launches if launch.name.endswith("forward"))
    assert not forward.wgmma_serialised
    assert simulator.launches[-1].written_bytes


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("name", [*CLASSES, pytest.param(SPREAD, marks=pytest.mark.slow)], indirect=True)
def test_no_order_of_warps_and_completions_changes_a_result(simulate, device, name, packed):
    """The simulator raises on a hazard or a deadlock."""
    call = call_of(name, device, packed)
    with simulate(sm_count=3):
        expected = call.verify("hopper")
    for seed, early in [(1, False), (2, True), (103, False), (104, True)]:
        with simulate(sm_count=3, seed=seed, early=early):
            call.check_repeat(call.run("hopper"), expected, "hopper")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "seed", "early"),
    [(CLASSES[0], 5, False), (CLASSES[0], 106, True), (SPREAD, 107, False)],
    indirect=["name"],
)
def test_the_shared_cases_in_other_orders(simulate, device, name, seed, early):
    dtype = torch.bfloat16
    calls = [random_call(device, dtype, (b, sq), (b, sk), **options) for b, sq, sk, options in DENSE.values()]
    calls += [packed_call(device, dtype, q, k, **options) for q, k, options in PACKED.values()]
    calls += [
        random_call(device, dtype, (3, queries), (3, 300), heads=(5, 1), key_mask=mask(), **options)
        for queries, options in PATHS.values()
        for mask in MASKS.values()
    ]
    for call in calls:
        with simulate(sm_count=4, seed=seed, early=early):
            call.verify("hopper")


def reached_from_waits(ptx, stop):
    """The PTX lines that a warp can get to from an mbarrier wait without passing one that matches `stop`."""
    lines = [line.partition("//")[0].strip() for line in ptx.splitlines()]
    labels = {line.partition(":")[0]: i for i, line in enumerate(lines) if ":" in line}
    targets = dict(re.findall(r"(\S+):\s+\.branchtargets([^;]*);", ptx))
    seen, todo = set(), [i for i, line in enumerate(lines) if "mbarrier.try_wait" in line]
    while todo:
        i = todo.pop()
        if i in seen or re.match(stop, lines[i]):
            continue
        seen.add(i)
        if jump := re.search(r"\b(bra|brx)\b.*\s(\S+);", lines[i]):
            todo += [labels[label] for label in re.findall(r"\$\w+", targets.get(jump[2], jump[2]))]
        if not re.match(r"(bra|brx|exit|ret)\b", lines[i]):
            todo.append(i + 1)
    return "\n".join(lines[i] for i in sorted(seen))


@pytest.mark.parametrize("name", [*CLASSES, pytest.param(SPREAD, marks=pytest.mark.slow)], indirect=True)
def test_a_barrier_and_a_fence_stand_between_a_wait_and_the_next_hand_over(hopper, device, name, monkeypatch):
    """A slot that goes round again before a slow warp has seen its phase hangs that warp, and TMA may overtake reads
    of a slot unless a fence comes first. The simulator shows neither, and some of these barriers are Triton's own.
    """
    launching, planned = import_module("granite_swa_kernels.backends.common.launching"), []
    monkeypatch.setattr(launching, "keep_alive", planned.append)
    call_of(name, device, packed=True).run("hopper")
    paged_call(name, device).run("hopper")
    kernels = [kernel.asm["ptx"] for kernel in planned if "mbarrier" in kernel.asm["ptx"]]
    assert len(kernels) == 3
    load, arrival = r"mbarrier::complete_tx", r"mbarrier\.arrive\.shared|expect_tx.*, 0;"
    for ptx in kernels:
        assert re.search(load, ptx)
        assert re.search(arrival, ptx)
        assert not re.findall(f"{load}|{arrival}", reached_from_waits(ptx, r"bar\.sync.*, 128;"))
        assert not re.findall(load, reached_from_waits(ptx, r"fence\.proxy\.async"))
    assert "cp.async.mbarrier.arrive.noinc" in kernels[2]  # Pages come by `cp.async`, which `wgmma` may overtake.
    assert "wgmma.mma_async" not in reached_from_waits(kernels[2], r"fence\.proxy\.async")


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_window_gradients_do_not_depend_on_the_number_of_blocks(simulate, device, packed):
    call, results = call_of(CLASSES[0], device, packed), []
    for blocks in (1, 5, 132):
        with simulate(sm_count=blocks):
            results.append(call.verify("hopper"))
        assert_identical(results[-1], results[0])


@pytest.mark.parametrize(
    ("group", "name"),
    [(1, CLASSES[0]), (2, CLASSES[1]), (3, CLASSES[0]), (8, CLASSES[1]), (3, SPREAD)],
    indirect=["name"],
)
def test_window_groups_pair_their_heads(hopper, device, group, name):
    """Odd groups have a head without a partner, and an odd number of pairs puts both subtiles in one step."""
    dim = int(name.split("/")[1][1:])
    random_call(device, torch.float16, (1, 301), heads=(2 * group, 2), dim=dim, window=128).verify("hopper")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "key", "options"), VARIANTS, ids=str)
def test_every_variant_that_tune_may_choose_is_right(hopper, device, monkeypatch, name, key, options):
    monkeypatch.setitem(tables.table(90)[name], key, options)
    call_of(name, device).verify("hopper")
    if key == "hopper.forward":
        paged_call(name, device).verify("hopper")


@pytest.mark.parametrize("layout", ["--plain", "--packed"])
def test_the_shipped_kernels_spill_nothing_and_overlap_their_matmuls(runner, layout):
    """ptxas may also wait after each `wgmma` without a warning, so this counts the waits."""
    if runner == "gpu":
        pytest.skip("uses no GPU, and takes minutes")
    kernels = [row for row in compiled("90", layout, "--hopper", *CLASSES) if row["wgmma"]]
    assert len(kernels) == 2 * len(CLASSES)
    assert [row for row in kernels if row["spills"] or 3 * row["wgmma_waits"] > row["wgmma"]] == []
