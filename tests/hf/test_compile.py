"""Whole models under `torch.compile(fullgraph=True)` and CUDA graph capture."""

import pytest
import torch
from transformers import CompileConfig
from transformers.masking_utils import create_causal_mask

from granite_swa_kernels import hf, ops

from .test_packing import CU_SEQ_LENS, DOCUMENTS, POSITIONS, assert_documents_are_apart
from .tiny import (
    PADDING,
    assert_same,
    assert_same_generation,
    assert_same_step,
    by_name,
    generate,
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
        return create_causal_mask(config, embeds, None, None, position_ids=positions).documents(2, 13, {})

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


def test_generate_with_a_compiled_decode_step():
    ours, stock = twins()
    config = CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    options = {"attention_mask": PADDING["left"], "cache_implementation": "static"}
    actual = generate(ours, tokens(), compile_config=config, disable_compile=False, **options)
    assert hasattr(ours, "_compiled_call")
    assert_same_generation(actual, generate(stock, tokens(), **options))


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
