"""What needs a CUDA device: graphs, streams, no waits for the device and, if it is real, large inputs."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from granite_swa_kernels import oracle
from granite_swa_kernels.backends import registry
from tests.caches import cache_call
from tests.support import attend, packed_call, padding_mask, random_call

pytestmark = pytest.mark.gpu
LAYOUTS = ["dense", "masked", "packed"]


@pytest.fixture(params=["auto", "triton", "hopper"])
def gpu_backend(request):
    if request.param != "auto" and (reason := registry.unavailable(request.param)):
        pytest.skip(f"{request.param}: {reason}")
    return request.param


def call_of(layout, device, tokens, heads=(5, 1), **options):
    """Three sequences of about `tokens` tokens."""
    if layout == "packed":
        return packed_call(device, torch.bfloat16, [2 * tokens - 70, 1, 0, tokens + 69], heads=heads, **options)
    if layout == "masked":
        options["key_mask"] = padding_mask(tokens, (tokens // 3, tokens), (0, tokens - 77), (0, tokens))
        options["key_mask"][2] = torch.rand(tokens) < 0.9
    return random_call(device, torch.bfloat16, (3, tokens), heads=heads, **options)


def capture(step):
    """Returns a graph of `step` and the tensors that each replay writes."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    return graph, results


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("window", [128, 1000, None])
def test_many_tiles_for_each_processor(window, layout, gpu_backend, device, sized):
    tokens, heads = sized((141, (5, 1)), (3001, (20, 4)))
    call_of(layout, device, tokens, heads, window=window).verify(gpu_backend)


@pytest.mark.parametrize("window", [128, None])
def test_head_dim_64_at_length(window, gpu_backend, device, sized):
    call_of("dense", device, *sized((141, (5, 1)), (4099, (20, 4))), dim=64, window=window).verify(gpu_backend)


def test_thousands_of_short_sequences(gpu_backend, device, sized):
    lengths = torch.randint(0, 30, (sized(12, 2000),)).tolist()
    packed_call(device, torch.bfloat16, lengths, window=128).verify(gpu_backend)


def test_decode_over_a_long_cache(gpu_backend, device, sized):
    random_call(device, torch.bfloat16, (2, 1), (2, sized(1003, 100_003))).verify(gpu_backend)


def test_results_larger_than_32_bit_offsets(device):
    """The last 200 rows see only the last 327 slots, and the last 200 slots are seen by those rows alone."""
    if torch.cuda.get_device_properties(device).total_memory < 70 * 2**30:
        pytest.skip("needs 70 GB of GPU memory")
    tokens = 2**31 // (20 * 128) + 500
    end = random_call(device, torch.bfloat16, (1, 200), (1, 327), heads=(20, 4), window=128).replace(dlse=None)
    whole = {}
    for name in ("q", "k", "v", "dout"):
        x = getattr(end, name)
        whole[name] = x.new_zeros(1, tokens, *x.shape[2:])
        whole[name][:, -x.shape[1] :] = x
    for backend in ("triton", "hopper"):
        if not registry.unavailable(backend):
            results = end.replace(**whole).run(backend)
            ends = {name: results[name][:, -200:].clone() for name in ("out", "dq")}
            ends |= {name: results[name][:, -327:].clone() for name in ("dk", "dv")}
            ends |= {"lse": results["lse"][..., -200:].clone(), "dsinks": results["dsinks"]}
            del results
            end.check(ends)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("window", [128, None])
def test_cuda_graph_of_a_training_step(window, layout, gpu_backend, device, sized):
    tokens = sized(90, 300)
    call = call_of(layout, device, tokens, window=window)
    graph, results = capture(lambda: call.run(gpu_backend))
    for x in (*call.inputs, call.dout, call.dlse):
        x.normal_()
    if layout == "masked":
        call.options["key_mask"].copy_(call.options["key_mask"].flip(0, 1))
    if layout == "packed":
        for name in ("cu_seqlens_q", "cu_seqlens_k"):
            call.options[name][1:4] = torch.tensor([3, tokens + 10, 2 * tokens + 11])
    graph.replay()
    call.check_repeat(results, call.run(gpu_backend), gpu_backend)


@pytest.mark.core
def test_cuda_graph_does_not_freeze_the_length(gpu_backend, device):
    q, k, v, sinks = random_call(device, torch.bfloat16, (1, 1), (1, 4096)).inputs
    q, v, sinks = q.zero_(), v.fill_(1), sinks.fill_(math.log(4096))
    offset = torch.tensor(128, dtype=torch.int32, device=device)
    graph, (out, _) = capture(lambda: attend(q, k, v, sinks, q_offset=offset, backend=gpu_backend))
    offset.fill_(4095)
    graph.replay()
    assert (out == 0.5).all()


def test_cuda_graph_draws_a_new_dropout_mask(device):
    call = random_call(device, torch.bfloat16, (2, 100), dim=64, dropout_p=0.5)
    graph, results = capture(lambda: call.run("auto"))
    graph.replay()
    first = results["out"].clone()
    graph.replay()
    assert not torch.equal(results["out"], first)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        *((layout, {"window": window}) for layout in LAYOUTS for window in (128, None)),
        ("masked", {"window": 128, "q_offset": torch.tensor([0, 5, -5])}),
        ("masked", {"window": 128, "dim": 64, "dropout_p": 0.1}),
    ],
)
def test_nothing_waits_for_the_device(layout, options, gpu_backend, device, sized):
    call = call_of(layout, device, sized(90, 300), **options)
    torch.manual_seed(1)
    expected = call.run(gpu_backend)
    torch.manual_seed(1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = call.run(gpu_backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    call.check_repeat(results, expected, gpu_backend)


def test_tf32_is_used_when_torch_allows_it(device):
    call = random_call(device, torch.float32, (2, 150), heads=(4, 2), dim=64, window=128)
    exact = call.run("auto")["out"]
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        rounded = attend(*call.inputs, window=128)[0]
    finally:
        matmul.fp32_precision = before
    assert not torch.equal(rounded, exact)
    # TF32 keeps three more bits than bfloat16.
    allowed = oracle.errors({"out": exact.bfloat16()}, *(x.bfloat16() for x in call.inputs), window=128)["out"]
    assert (rounded - exact).abs().max() < allowed.largest_allowed / 2


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu_than_the_current_one(gpu_backend):
    with torch.cuda.device(0):
        call_of("masked", torch.device("cuda:1"), 90, window=128).verify(gpu_backend)


@pytest.mark.parametrize("window", [128, None])
def test_a_new_thread_runs_kernels_that_are_already_loaded(window, gpu_backend, device):
    inputs = call_of("dense", device, 90).inputs
    expected = attend(*inputs, window=window, backend=gpu_backend)[0]
    attend(*inputs, window=window, backend=gpu_backend)  # Leaves freed memory, so that the thread need not allocate.
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(attend, *inputs, window=window, backend=gpu_backend).result()[0], expected)


@pytest.mark.parametrize("options", [{}, {"page_size": 16}, {"fp8": True}, {"queries": 16}], ids=str)
def test_long_ragged_caches(options, cache_backend, device, sized):
    lengths, heads = sized(([1003, 17, 300], (10, 2)), ([100_003, 17, 30_000], (20, 4)))
    cache_call(device, torch.bfloat16, lengths, heads=heads, **options).verify(cache_backend)


@pytest.mark.parametrize("options", [{"slots": 5000}, {"ring": True, "window": 128, "slots": 128}], ids=str)
@pytest.mark.core
def test_one_cuda_graph_decodes_at_every_length(options, cache_backend, device):
    """Capture would also fail if anything waited for the device."""
    if cache_backend == "eager":
        pytest.skip("reads the lengths on the host")
    captured = cache_call(device, torch.bfloat16, [128, 3], **options)
    graph, results = capture(lambda: captured.run(cache_backend))
    call = cache_call(device, torch.bfloat16, [4095, 700], **options)
    for target, source in zip(*((*x.inputs, x.options["k"], x.options["v"]) for x in (captured, call)), strict=True):
        target.copy_(source)
    graph.replay()
    call.k_cache, call.v_cache = captured.k_cache, captured.v_cache
    call.check(*results)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_cache_on_another_gpu_than_the_current_one(cache_backend):
    with torch.cuda.device(0):
        cache_call(torch.device("cuda:1"), torch.bfloat16, [300, 5]).verify(cache_backend)
        assert torch.cuda.current_device() == 0
