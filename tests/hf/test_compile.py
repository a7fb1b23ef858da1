"""Whole models under `torch.compile(fullgraph=True)` and CUDA graph capture."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import detect_fake_mode
from torch._inductor.compile_fx import compile_fx
from torch._inductor.fx_passes.post_grad import post_grad_passes
from torch._inductor.virtualized import V
from transformers import CompileConfig, StaticCache

from granite_swa_kernels import hf
from granite_swa_kernels.ops import attention as ops
from granite_swa_kernels.ops import kvcache

from .test_caches import run, uncached
from .tiny import (
    PADDING,
    assert_same,
    assert_same_generation,
    assert_same_step,
    by_name,
    generate,
    rows,
    tokens,
    twins,
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(model, **options):
    model.compile(fullgraph=True, **{"backend": "aot_eager", **options})
    return model


@pytest.mark.parametrize("switch", [hf.enable, by_name])
def test_a_padded_training_step(switch):
    ours, stock = twins(switch=switch)
    assert_same_step(compiled(ours), stock, tokens(), attention_mask=PADDING["holes"], use_cache=False)


@pytest.mark.parametrize("switch", [hf.enable, by_name])
@torch.no_grad()
def test_one_graph_serves_every_length(switch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    ours, stock = twins(switch=switch)
    compiled(ours, backend=backend)
    for length in (13, 7, 150):
        ids = tokens(length=length)
        torch._dynamo.mark_dynamic(ids, 1)
        assert_same(ours(ids, use_cache=False).logits, stock(ids).logits)
    [graph] = graphs
    op = ops.attention if switch is hf.enable else torch.ops.granite_swa._attention_in_documents.default
    calls = [node for node in graph.graph.nodes if node.target is op]
    assert [node.args[0].meta["example_value"].ndim for node in calls] == [4, 4]


def compiled_steps(model, ids, backend, **options):
    config = CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    return generate(model, ids, cache_implementation="static", compile_config=config, disable_compile=False, **options)


def inductor_without_codegen(graphs):
    """A backend that runs all of Inductor's passes, which decide what is copied, and then the graph as it is."""

    def inner(graph, inputs, **options):
        with V.set_fake_mode(detect_fake_mode(inputs)):
            post_grad_passes(graph, is_inference=True)
        graph.recompile()
        graphs.append(graph.graph)
        return make_boxed_func(graph)

    return lambda graph, inputs: compile_fx(graph, inputs, inner, {"force_disable_caches": True})


@pytest.mark.parametrize("mask", [None, rows("11", "01")], ids=["dense", "padded"])
def test_one_graph_that_copies_no_cache_serves_every_step(mask):
    ours, stock = twins()
    graphs, ids, options = [], tokens(length=2), {"attention_mask": mask, "max_new_tokens": 12}
    actual = compiled_steps(ours, ids, inductor_without_codegen(graphs), **options)
    assert_same_generation(actual, generate(stock, ids, **options))
    [graph] = graphs
    # A length that was an input would make each step a CUDA graph of its own.
    assert all(torch.is_tensor(node.meta["val"]) for node in graph.find_nodes(op="placeholder"))
    calls = graph.find_nodes(op="call_function", target=kvcache.attention_with_kvcache)
    assert len(calls) == 2
    for node in [cache for call in calls for cache in call.args[1:3]]:
        while node.op != "placeholder":
            assert node.target.is_view
            node = node.args[0]
        # Inductor leaves a copy of the input onto itself, for which it emits nothing.
        assert all(user.target.is_view or user.args == (node, node) for user in node.users)


def test_the_name_alone_compiles_a_step_that_only_reads_the_cache():
    ours, stock = twins(switch=by_name)
    graphs, options = [], {"attention_mask": PADDING["left"], "max_new_tokens": 2}
    actual = compiled_steps(ours, tokens(), inductor_without_codegen(graphs), **options)
    assert_same_generation(actual, generate(stock, tokens(), **options))
    assert len(graphs[0].find_nodes(op="call_function", target=kvcache.read_kvcache)) == 2


def test_compiled_chunks_of_a_prefill():
    ours, stock = twins()
    ids, mask = tokens(length=39), PADDING["holes"].repeat(1, 3)
    actual = compiled_steps(ours, ids, "eager", attention_mask=mask, prefill_chunk_size=18)
    assert_same_generation(actual, generate(stock, ids, attention_mask=mask))


def test_a_compiled_model_generates_on_the_default_cache():
    ours, stock = twins()
    options = {"attention_mask": PADDING["left"], "max_new_tokens": 4}
    actual = generate(compiled(ours, backend="eager"), tokens(), **options)
    assert_same_generation(actual, generate(stock, tokens(), **options))


@pytest.mark.gpu
@pytest.mark.slow
def test_generate_under_cuda_graphs():
    ours, stock = twins()
    counters.clear()
    options = {"attention_mask": PADDING["left"], "max_new_tokens": 6}
    actual = generate(ours, tokens(), cache_implementation="static", disable_compile=False, **options)
    assert_same_generation(actual, generate(stock, tokens(), **options))
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (1, 0)


@pytest.fixture
def fallback(monkeypatch):
    """A GPU without kernels."""
    monkeypatch.setenv("GRANITE_SWA_DISABLE", "triton,hopper,cuda,torch")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("switch", "options"),
    [
        (hf.enable, {}),
        pytest.param(hf.enable, {"attention_mask": PADDING["holes"], "prefill_chunk_size": 5}, marks=pytest.mark.slow),
        pytest.param(by_name, {}, marks=pytest.mark.slow),
    ],
)
def test_a_step_on_the_fallback_hands_it_no_length_to_read(switch, options, fallback):
    ours, stock = twins(switch=switch)
    calls = []

    def backend(graph, inputs):
        calls.extend(
            node for node in graph.graph.nodes if "granite_swa" in str(node.target) and "rope" not in node.name
        )
        return graph

    assert_same_generation(compiled_steps(ours, tokens(), backend, **options), generate(stock, tokens(), **options))
    calls = [call for call in calls if torch.Tag.cudagraph_unsafe not in call.target.tags]
    tensors = [x.meta["example_value"] for call in calls for x in call.all_input_nodes]
    assert len(calls) >= 2
    assert not any(torch.is_tensor(x) and x.dtype in (torch.int32, torch.int64) for x in tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("in_place", [pytest.param(False, marks=pytest.mark.slow), True])
@torch.no_grad()
def test_chunks_on_the_fallback_with_their_offsets_on_the_device(in_place, fallback):
    ours, stock = twins()
    cache = StaticCache(ours.config, 39)
    cache = hf.in_place(cache) if in_place else cache
    first = run(ours, cache, 0, 2)
    rest = run(compiled(ours, backend="eager"), cache, 2, 5, 8)
    assert_same(torch.cat([first, rest], 1), uncached(stock, 0, 8))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("cause", "switch"), [("float64", hf.enable), ("fallback", by_name)])
def test_generate_under_cuda_graphs_without_kernels(cause, switch, request):
    if cause == "fallback":
        request.getfixturevalue("fallback")
    ours, stock = twins(switch=switch)  # stock stays in float32: in float64 it gives NaN on a padded row
    options = {"attention_mask": PADDING["left"], "max_new_tokens": 6}
    ours = ours.double() if cause == "float64" else ours
    actual = generate(ours, tokens(), cache_implementation="static", disable_compile=False, **options)
    assert_same_generation(actual, generate(stock, tokens(), **options))


def captured(function):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        return graph, function()


@pytest.mark.gpu
@pytest.mark.parametrize("switch", [hf.enable, by_name])
@torch.no_grad()
def test_a_captured_forward_follows_new_padding(switch):
    ours, stock = twins(switch=switch)
    ids, mask = tokens(), PADDING["left"].clone()
    graph, logits = captured(lambda: ours(ids, attention_mask=mask, use_cache=False).logits)
    mask.copy_(PADDING["holes"])
    graph.replay()
    assert_same(logits, stock(ids, attention_mask=mask).logits)
