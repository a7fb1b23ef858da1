"""The plugin's classes without an engine: on the kernels in vLLM's layouts, and what they refuse."""

import functools
import math
import types
import weakref
from unittest import mock

import pytest
import torch

pytest.importorskip("vllm", reason="needs vLLM: run scripts/vllm-test")

import ptxsim
import triton
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout, compute_layout_strides
from vllm.v1.worker.utils import clear_layer_kv_caches

from granite_swa_kernels import attention_with_kvcache
from granite_swa_kernels.backends.recording import StandIn
from granite_swa_kernels.vllm import backend as plugin
from tests.caches import cache_call
from tests.support import poisoned_allocations, skip_if_refused

SPEC = {"block_size": 16, "num_kv_heads": 2, "head_size": 128, "dtype": torch.bfloat16}


def in_layout(call, layout):
    """The middle one of three layers, with FP8 as bytes."""
    cache = torch.cat([call.k_cache, call.v_cache], -1).transpose(1, 2)
    cache = cache.view(torch.uint8) if cache.element_size() == 1 else cache
    strides = compute_layout_strides(AttentionSpec(**SPEC | {"dtype": cache.dtype}), len(cache), 3, layout)
    memory = torch.full((3 * cache.nbytes,), 0xFF, dtype=torch.uint8, device=cache.device)
    layers = memory.as_strided((3, *cache.shape[:3], cache.shape[3] * cache.element_size()), strides)
    return layers[1].view(cache.dtype).copy_(cache)


@pytest.mark.parametrize("layout", KVCacheLayout, ids=lambda layout: layout.name)
@pytest.mark.parametrize(("window", "fp8"), [(128, False), (None, False), (None, True)])
def test_a_padded_mixed_batch_is_read_in_place(cache_backend, device, half, layout, window, fp8, monkeypatch):
    queries, lengths = [1, 40, 3, 1, 0, 0], [700, 200, 150, 1, 0, 0]
    call = cache_call(device, half, lengths, queries, 0, page_size=16, fp8=fp8, padding=(0, 3), window=window)
    layer, table = types.SimpleNamespace(), call.options["block_table"]
    if fp8:  # vLLM has one scale for each head, and none for each sequence.
        scales = call.options["k_scale"], call.options["v_scale"]
        layer._k_scale, layer._v_scale = (x[0] for x in scales)
        call.histories = [
            [x * scale[0, :, None].double() / scale[row, :, None] for x, scale in zip(history, scales, strict=True)]
            for row, history in enumerate(call.histories)
        ]
    # vLLM puts page 0, which is NaN here, in place of each page that it has freed or not yet given out.
    table[call.k_cache.float().isnan().flatten(1).all(1)[table]] = 0
    cache, results = in_layout(call, layout), []

    def on_the_backend(*args, **options):
        results.extend(attention_with_kvcache(*args, **options, return_lse=True, backend=cache_backend))

    monkeypatch.setattr(plugin, "attention_with_kvcache", on_the_backend)
    monkeypatch.setattr(plugin, "WARM_UP", [])
    monkeypatch.setattr(StandIn, "copy_", lambda *_: pytest.fail("a tensor was copied"))
    sinks = torch.nn.Parameter(call.sinks, requires_grad=False)
    impl = plugin.GraniteSWAImpl(10, 128, 128**-0.5, 2, None, window, "fp8" if fp8 else "auto", 0, sinks=sinks)
    metadata = plugin.GraniteSWAMetadata(call.options["cu_seqlens_q"], call.lengths, table)
    q = call.q.new_empty(len(call.q), 14, 128)[:, :10].copy_(call.q)  # a part of the fused projection
    out = torch.full_like(call.q, math.nan)
    with torch.inference_mode(), skip_if_refused(cache_backend), poisoned_allocations():
        impl.forward(layer, q, None, None, cache, metadata, out)
    call.check(out, results[1])


@pytest.mark.parametrize("heads", [(64, 8), (5, 1)], ids=["gpt-oss", "a quarter of GraniteSWA"])
@pytest.mark.parametrize(
    ("target", "sm_count", "backend", "invariant"),
    [("sm_80", 108, "triton", "0"), ("sm_90", 132, "hopper", "0"), ("sm_90", 132, "triton", "1")],
)
def test_no_kernel_is_left_to_compile_after_the_first_step(heads, target, sm_count, backend, invariant, monkeypatch):
    """Later it would stall a request, or happen inside a capture. Here the kernels are only named, and never run."""
    named, warmup = set(), triton.JITFunction.warmup

    def name(kernel, *args, **options):
        warmup(kernel, *args, **options)
        return mock.MagicMock(run=lambda *_: None, function=0, packed_metadata=0)

    monkeypatch.setattr(triton.JITFunction, "warmup", name)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda fn, key, **_: named.add((fn.name, key)) or True)
    monkeypatch.setattr(plugin, "attention_with_kvcache", functools.partial(attention_with_kvcache, backend=backend))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", invariant)
    projected, out = (
        torch.empty(8192, count, 64, dtype=torch.bfloat16) for count in (heads[0] + 2 * heads[1], heads[0])
    )
    zeros, sinks = torch.zeros(1025, 128, dtype=torch.int32), out.new_zeros(heads[0])
    layers = [plugin.GraniteSWAImpl(heads[0], 64, 0.1, heads[1], None, window, sinks=sinks) for window in (128, None)]

    def step(tokens, requests, pages):
        cache = out.new_empty(pages, 64, heads[1], 128).transpose(1, 2)
        batch = plugin.GraniteSWAMetadata(zeros.view(-1)[: requests + 1], zeros.view(-1)[:requests], zeros[:requests])
        for layer in layers:
            layer.forward(None, projected[:tokens, : heads[0]], None, None, cache, batch, out[:tokens])

    with ptxsim.device(target, sm_count=sm_count):
        step(8, 8, pages=16)
        assert named
        at_first = set(named)
        for tokens in (*range(1, 140), 255, 256, 500, 1024, 3000, 8192):
            for requests in {min(tokens, x) for x in (1, 2, 7, 16, 100, 256, 1024)}:
                step(tokens, requests, pages=33)
    assert named == at_first


def test_a_layer_follows_its_cache_and_lets_go_of_it():
    """vLLM gives a layer a small cache for profiling, frees it, and then gives it the real one."""
    layer = types.SimpleNamespace(impl=plugin.GraniteSWAImpl(2, 16, 1.0, 2))
    metadata = plugin.GraniteSWAMetadata(torch.tensor([0, 1]), torch.tensor([5]), torch.tensor([[0]]))
    forward = functools.partial(layer.impl.forward, layer, torch.ones(1, 2, 16), None, None)
    assert not forward(torch.tensor([]), None, torch.ones(1, 2, 16)).any()
    for value in (1.0, 2.0):
        layer.kv_cache = torch.full((1, 2, 16, 32), value)
        torch.testing.assert_close(
            forward(layer.kv_cache, metadata, torch.empty(1, 2, 16)), torch.full((1, 2, 16), value)
        )
    cache = weakref.ref(layer.kv_cache)
    clear_layer_kv_caches([layer])
    assert cache() is None


def reasons(capability=(8, 0), **changes):
    config = AttentionSelectorConfig(64, torch.bfloat16, "auto", None, has_sink=True, has_sliding_window=True)
    arguments = config._replace(**changes)._asdict()
    return plugin.GraniteSWABackend.validate_configuration(device_capability=DeviceCapability(*capability), **arguments)


@pytest.mark.parametrize(
    "changes",
    [
        {"capability": (12, 0), "head_size": 256, "block_size": 48},
        {"kv_cache_dtype": "bfloat16"},
        {"kv_cache_dtype": "fp8_e4m3", "use_per_head_quant_scales": True},
        {"use_kv_connector": True, "use_adaptive_verification": True},
        {"use_batch_invariant": True},
    ],
    ids=str,
)
def test_vllm_accepts(changes):
    assert not reasons(**changes)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"capability": (7, 5)}, "compute capability"),
        ({"head_size": 512}, "head_size"),
        ({"head_size": 72, "kv_cache_dtype": "fp8"}, "multiple of 16"),
        ({"kv_cache_dtype": "float16"}, "needs a float16 model"),
        ({"kv_cache_dtype": "nvfp4"}, "kv_cache_dtype"),
        ({"block_size": 8}, "block_size"),
        ({"attn_type": "encoder_only"}, "attention type"),
        ({"use_non_causal": True}, "non-causal"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_mla": True}, "MLA"),
        ({"use_dcp": True}, "DCP"),
        ({"use_pcp": True}, "PCP"),
    ],
    ids=str,
)
def test_vllm_refuses(changes, reason):
    [given] = reasons(**changes)
    assert reason in given


def test_batch_invariance_in_float32_is_refused_at_start_up(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert reasons(dtype=torch.float32, use_batch_invariant=True) == [
        "batch invariance needs a bfloat16 or float16 model"
    ]


def test_what_vllm_does_not_ask_about_is_refused_too():
    with pytest.raises(NotImplementedError, match="ALiBi"):
        plugin.GraniteSWAImpl(2, 64, 1.0, 2, [0.5, 0.25])
    with pytest.raises(NotImplementedError, match="one head size"):
        plugin.GraniteSWAMetadataBuilder(AttentionSpec(**SPEC, head_size_v=64), [], None, "cpu")
    builder = plugin.GraniteSWAMetadataBuilder(AttentionSpec(**SPEC), [], None, "cpu")
    with pytest.raises(NotImplementedError, match="causal"):
        builder.build(0, types.SimpleNamespace(causal=False))
