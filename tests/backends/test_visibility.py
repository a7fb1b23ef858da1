"""Which keys each query sees: lengths, windows, offsets, masks and packing, on every backend and kernel path."""

import random

import pytest
import torch

from granite_swa_kernels import oracle
from tests.support import attend, packed_call, padding_mask, random_call

# name: (batch, queries, keys, options). Those of one path are together, since they share their kernels.
DENSE = {
    "window-128": (2, 333, 333, {"window": 128}),
    "window-127": (1, 256, 256, {"window": 127}),
    "window-longer-than-input": (3, 37, 37, {"window": 128}),
    "window-chunk": (2, 70, 401, {"window": 128}),
    "window-more-queries-than-keys": (2, 150, 61, {"window": 128}),
    "window-in-static-cache": (2, 90, 500, {"window": 128, "q_offset": 201}),
    "window-past-last-key": (1, 200, 100, {"window": 128, "q_offset": 90}),
    "window-before-first-key": (1, 50, 100, {"window": 128, "q_offset": -50}),
    "window-two-sided": (2, 190, 211, {"window": 64, "causal": False}),
    "window-1": (2, 131, 131, {"window": 1}),
    "window-2": (1, 131, 140, {"window": 2}),
    "window-33": (1, 200, 200, {"window": 33}),
    "window-64-many-tiles": (5, 129, 129, {"window": 64}),
    "full": (2, 389, 389, {}),
    "full-whole-tiles": (1, 256, 256, {}),
    "full-short": (3, 7, 7, {}),
    "full-chunk": (2, 53, 600, {}),
    "full-more-queries-than-keys": (1, 190, 45, {}),
    "full-in-static-cache": (2, 60, 500, {"q_offset": 131}),
    "full-past-last-key": (1, 40, 150, {"q_offset": 2**29}),
    "full-before-first-key": (1, 40, 150, {"q_offset": -(2**29)}),
    "full-two-sided": (2, 75, 271, {"causal": False}),
    "wide-129": (1, 300, 300, {"window": 129}),
    "wide-300": (1, 211, 640, {"window": 300}),
    "wide-two-sided": (1, 330, 330, {"window": 128, "causal": False}),
    "wide-huge": (1, 70, 170, {"window": 2**40, "causal": False}),
    "decode-window": (3, 1, 300, {"window": 128}),
    "decode-full": (3, 1, 701, {}),
    "decode-first-token": (2, 1, 1, {}),
    "decode-draft": (2, 6, 133, {"window": 128}),
    "decode-in-static-cache": (2, 2, 400, {"window": 128, "q_offset": 150}),
    "decode-two-sided": (2, 3, 90, {"causal": False, "q_offset": 0}),
}
# (queries, options) over 300 slots
PATHS = {"window": (171, {"window": 128}), "full": (171, {}), "decode": (2, {"window": 128})}
MASKS = {
    "left-padding": lambda: padding_mask(300, (0, 300), (141, 300), (299, 300)),
    "right-padding": lambda: padding_mask(300, (0, 1), (0, 128), (0, 217)),
    "both-ends-and-nothing": lambda: padding_mask(300, (65, 250), (0, 0), (190, 193)),
    "scattered-holes": lambda: torch.rand(3, 300) < torch.tensor([[0.9], [0.5], [0.02]]),
    "one-hole-and-none": lambda: ~padding_mask(300, (250, 251), (10, 290), (0, 20)),
}
# name: (query lengths, key lengths, options)
PACKED = {
    "window": ([150, 1, 0, 64, 259, 13], None, {"window": 128}),
    "window-chunks": ([40, 90, 0, 30, 60], [300, 90, 50, 0, 20], {"window": 128}),
    "window-rows-outside": ([70, 140], None, {"window": 128, "before": 5, "after": 77}),
    "window-two-sided": ([130, 9, 70], [100, 200, 70], {"window": 64, "causal": False}),
    "window-many-short": ([3, 11, 1, 20, 8, 0, 17, 9] * 3, None, {"window": 128}),
    "window-7": ([31, 100, 5], [60, 100, 30], {"window": 7}),
    "full": ([290, 1, 0, 128, 77], None, {}),
    "full-chunks": ([40, 90, 0, 30, 60], [300, 90, 50, 0, 20], {"before": 3, "after": 9}),
    "full-two-sided": ([100, 9, 70], [33, 200, 70], {"causal": False}),
    "wide": ([350, 140], None, {"window": 200}),
    "decode-window": ([1, 1, 0, 1, 3], [300, 1, 9, 128, 131], {"window": 128}),
    "decode-full": ([1, 1, 25, 1, 1], [400, 0, 70, 2, 65], {}),
}


@pytest.mark.parametrize("name", DENSE)
def test_dense(name, backend, device, half):
    batch, queries, keys, options = DENSE[name]
    random_call(device, half, (batch, queries), (batch, keys), **options).verify(backend)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("path", PATHS)
def test_key_mask(path, mask, backend, device, half):
    queries, options = PATHS[path]
    random_call(device, half, (3, queries), (3, 300), heads=(5, 1), key_mask=MASKS[mask](), **options).verify(backend)


def test_key_mask_of_a_long_cache(backend, device, half):
    mask = padding_mask(9000, (4090, 8200), (8193, 9000))
    mask[1, 8900] = False
    random_call(device, half, (2, 1), (2, 9000), heads=(5, 1), key_mask=mask).verify(backend)


@pytest.mark.parametrize("offsets", [[129, 0, 60], [-100, 290, -(2**40)], 77], ids=["each", "outside", "0-d"])
@pytest.mark.parametrize("path", PATHS)
def test_offsets_on_the_device(path, offsets, backend, device, half):
    queries, options = PATHS[path]
    mask = padding_mask(300, (20, 300), (0, 300), (0, 300))
    mask[2, 61] = False
    options = options | {"q_offset": torch.tensor(offsets), "key_mask": mask}
    random_call(device, half, (3, queries), (3, 300), heads=(5, 1), **options).verify(backend)


def test_int32_offsets_without_a_mask(backend, device, half):
    offsets = torch.tensor([250, 0, 127, 128], dtype=torch.int32)
    random_call(device, half, (4, 1), (4, 300), window=128, q_offset=offsets).verify(backend)


@pytest.mark.parametrize("name", PACKED)
def test_packed(name, backend, device, half):
    q_lengths, k_lengths, options = PACKED[name]
    packed_call(device, half, q_lengths, k_lengths, **options).verify(backend)


def test_packed_boundaries_are_clamped(backend, device, half):
    cu = torch.tensor([-5, 40, 150, 1000, 2**31 - 1], dtype=torch.int32)
    random_call(device, half, (200,), cu_seqlens_q=cu, cu_seqlens_k=cu, window=128).verify(backend)


def test_packed_int64_boundaries(backend, device, half):
    cu = torch.tensor([0, -1, 40, -1, 150, -1, 2**40]).to(device)[::2]
    random_call(device, half, (200,), cu_seqlens_q=cu, cu_seqlens_k=cu, window=128).verify(backend)


@pytest.mark.parametrize(
    ("q_shape", "k_shape"), [((0, 50), (0, 50)), ((2, 0), (2, 50)), ((2, 50), (2, 0)), ((2, 0), (2, 0))], ids=str
)
@pytest.mark.parametrize("masked", [False, True], ids=["plain", "masked"])
def test_empty_dense(masked, q_shape, k_shape, backend, device, half):
    options = {"key_mask": torch.ones(k_shape, dtype=torch.bool)} if masked else {}
    random_call(device, half, q_shape, k_shape, window=128, **options).verify(backend)


@pytest.mark.parametrize(
    ("q_lengths", "k_lengths", "after"),
    [([], [], 0), ([], [], 40), ([0, 0], [9, 30], 0), ([50, 9], [0, 0], 0)],
    ids=str,
)
def test_empty_packed(q_lengths, k_lengths, after, backend, device, half):
    packed_call(device, half, q_lengths, k_lengths, after=after, window=128).verify(backend)


@pytest.mark.parametrize("seed", range(8))
def test_each_row_counts_its_keys_exactly(seed, backend, device, half):
    """With q = 0 and a sink of 0, `exp(lse) - 1` is the number of keys seen, so one key too many cannot hide."""
    draw = random.Random(seed)

    def length():
        return draw.choice([1, 2, 31, 64, 65, 127, 128, 129, draw.randint(1, 300)])

    for _ in range(5):
        options = {"window": draw.choice([None, 128, length()]), "causal": draw.random() < 0.7}
        layout = draw.choice(["dense", "masked", "packed"])
        if layout == "packed":
            call = packed_call(device, half, *([length() for _ in range(3)] for _ in "qk"), heads=(5, 1), **options)
        else:
            keys = length()
            options["q_offset"] = draw.choice([None, draw.randint(-40, keys + 40)])
            if layout == "masked":
                options["key_mask"] = torch.rand(2, keys) < draw.choice([0.1, 0.9, 1])
            call = random_call(device, half, (2, length()), (2, keys), heads=(5, 1), **options)
        inputs = torch.zeros_like(call.q), call.k, call.v, torch.zeros_like(call.sinks)
        lse = attend(*inputs, backend=backend, **call.options)[1]
        expected = oracle.reference(*inputs, **call.options)["lse"]
        assert torch.equal(lse.double().exp().round(), expected.exp().round()), call.options


@pytest.mark.parametrize("window", [128, None])
def test_a_nan_gradient_stays_in_its_packed_sequence(window, backend, device, half):
    call = packed_call(device, half, [101, 89], window=window)
    expected = call.run(backend)
    call.dout[100] = torch.nan
    results = call.run(backend)
    for name in ("dk", "dv"):
        assert torch.equal(results[name][101:], expected[name][101:])
