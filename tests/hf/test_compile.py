"""Whole models under `torch.compile(fullgraph=True)` and CUDA graph capture."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import detect_fake_mode
from torch._inductor.compile_fx import compile_fx
from torch._inductor.fx_passes.post_grad import post_grad_passes
from torch._inductor.virtualized import V
from transformers import CompileConfig
from transformers.masking_utils import create_causal_mask

from granite_swa_kernels import hf
from granite_swa_kernels.ops import attention as ops
from granite_swa_kernels.ops import kvcache

from .test_packing import CU_SEQ_LENS, DOCUMENTS, POSITIONS, assert_documents_are_apart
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


@pytest.mark.parametrize("checkpointing", [False, True])
def test_packing_by_positions(checkpointing):
    ours, stock = twins()
    if checkpointing:
        ours.gradient_checkpointing_enable({"use_reentrant": False})
    assert_documents_are_apart(compiled(ours.train()), stock, DOCUMENTS, position_ids=POSITIONS, use_cache=False)


def test_inductor_finds_the_documents():
    config = twins()[0].config

    @torch.compile(fullgraph=True)
    def documents(embeds, positions):
        return create_causal_mask(config, embeds, None, None, position_ids=positions).documents({})

    found = documents(POSITIONS.float()[..., None], POSITIONS)
    assert found.unique_consecutive().tolist() == CU_SEQ_LENS.tolist()


def test_packing_by_cu_seq_lens():
    ours, stock = twins()
    packed = {"position_ids": POSITIONS, "cu_seq_lens_q": CU_SEQ_LENS, "cu_seq_lens_k": CU_SEQ_LENS}
    assert_documents_are_apart(compiled(ours, backend="eager"), stock, DOCUMENTS, **packed)


@pytest.mark.parametrize(("switch", "query_dims"), [(hf.enable, 4), (by_name, 3)])
@torch.no_grad()
def test_one_graph_serves_every_length(switch, query_dims):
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
    # Only an enabled model knows that its caller gave no positions, and so that the batch cannot be packed.
    calls = [node for node in graph.graph.nodes if node.target is ops.attention]
    assert [node.args[0].meta["example_value"].ndim for node in calls] == [query_dims] * 2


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
def test_generate_under_cuda_graphs():
    ours, stock = twins()
    counters.clear()
    options = {"attention_mask": PADDING["left"], "max_new_tokens": 12}
    actual = generate(ours, tokens(), cache_implementation="static", disable_compile=False, **options)
    assert_same_generation(actual, generate(stock, tokens(), **options))
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (1, 0)


@torch.no_grad()
def test_packing_that_a_graph_cannot_serve_is_refused():
    ours = compiled(twins()[0].cpu(), backend="eager")  # on a GPU, a failed assertion ends the CUDA context
    with pytest.raises(RuntimeError, match="position_ids restart"):
        ours(tokens().cpu(), position_ids=POSITIONS.cpu())
    with pytest.raises(RuntimeError, match="too many short documents"):
        ours(tokens(1, 200).cpu(), position_ids=torch.arange(200)[None] % 2, use_cache=False)


@pytest.mark.gpu
@pytest.mark.parametrize("switch", [hf.enable, by_name])
@torch.no_grad()
def test_a_captured_forward_follows_new_padding(switch):
    ours, stock = twins(switch=switch)
    ids, mask = tokens(), PADDING["left"].clone()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        ours(ids, attention_mask=mask, use_cache=False)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        logits = ours(ids, attention_mask=mask, use_cache=False).logits
    mask.copy_(PADDING["holes"])
    graph.replay()
    assert_same(logits, stock(ids, attention_mask=mask).logits)
