"""Packed batches in compiled, exported and captured graphs, against the same model run op by op."""

import copy

import pytest
import torch
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import StaticCache

from granite_swa_kernels import hf
from granite_swa_kernels.ops import packed

from .test_compile import _fresh_compiler, captured, fallback  # noqa: F401
from .test_packing import CU_SEQ_LENS, DOCUMENTS, POSITIONS, assert_documents_are_apart
from .tiny import CACHE, DEVICE, PADDING, assert_same, assert_same_step, by_name, gradients, rows, tokens, twins

SWITCHES = pytest.mark.parametrize("switch", [hf.enable, by_name])
SLOTS = torch.arange(512, device=DEVICE)[None]
LAYOUTS = [SLOTS % 300, torch.where(SLOTS < 432, SLOTS % 300, 0), SLOTS, SLOTS % 2, SLOTS.clamp(max=7)]


def ops_of_graphs(model):
    """Compiles it as `Trainer` does, without `fullgraph`. Returns the list of each graph's ops of this package."""
    found = []

    def backend(graph, inputs):
        targets = [str(node.target) for part in graph.modules() for node in part.graph.nodes]
        found.append([x.split(".")[1] for x in targets if x.startswith("granite_swa.") and "rope" not in x])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model.compile(backend=backend)
    return found


def assert_same_steps(ours, reference, ids, layouts, **inputs):
    for positions in layouts:
        ours.zero_grad(), reference.zero_grad()
        assert_same_step(ours, reference, ids, position_ids=positions.clone(), **inputs)


@pytest.mark.parametrize(
    ("switch", "inputs", "checkpointing"),
    [
        (hf.enable, {}, False),
        (hf.enable, {"use_cache": False}, True),
        (hf.enable, {"attention_mask": SLOTS < 500, "use_cache": False}, False),
        (by_name, {}, False),
        (by_name, {"use_cache": False}, False),
        (by_name, {"attention_mask": SLOTS < 500, "use_cache": False}, True),
    ],
)
def test_one_graph_trains_on_any_number_of_documents(switch, inputs, checkpointing):
    ours = twins(switch=switch)[0].train()
    reference = copy.deepcopy(ours)
    if checkpointing:
        ours.gradient_checkpointing_enable({"use_reentrant": False})
    found = ops_of_graphs(ours)
    # Where the `kernels` package is installed, a stock attention module has a side effect that checkpointing refuses.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=switch is by_name):
        assert_same_steps(ours, reference, tokens(1, 512), LAYOUTS, **inputs)
    [ops] = found
    search, attend = "_find_documents", "_attention_in_documents"
    assert ops == ([search, attend, attend] if switch is hf.enable else [search, attend] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["default", pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
def test_inductor_with_many_short_documents(mode, sized):
    length = 8192 if mode == "default" else sized(160, 8192)
    ours, slots = twins()[0].train(), torch.arange(length, device=DEVICE)[None]
    reference = copy.deepcopy(ours)
    counters.clear()
    if mode == "default":
        ours.gradient_checkpointing_enable({"use_reentrant": False})
    ours.compile(fullgraph=True, mode=mode, dynamic=mode == "default")
    layouts = [slots % 40, slots % (length * 5 // 8)] * (1 if mode == "default" else 3)
    assert_same_steps(ours, reference, tokens(1, length), layouts, use_cache=mode != "default")
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (1, 0)


@SWITCHES
@torch.no_grad()
def test_the_packed_kernels_run_only_on_a_packed_batch_and_errors_stay_errors(switch, monkeypatch):
    ours, stock = twins(switch=switch)
    entries, attention = [], packed.ops.attention
    ours.compile(fullgraph=True, backend="eager")
    ours(tokens(), position_ids=POSITIONS)
    monkeypatch.setattr(packed.ops, "attention", lambda *x: entries.append(x[6] is None or len(x[6])) or attention(*x))
    assert_documents_are_apart(ours, stock, DOCUMENTS, backward=False, position_ids=POSITIONS)
    assert_same(ours(tokens(), position_ids=SLOTS[:, :13].repeat(2, 1)).logits, stock(tokens()).logits)
    assert entries == [8, 8, True, True]
    with pytest.raises(ValueError, match="tokens that share a position"):
        ours(tokens(), position_ids=rows("0001234567899", "0123456789999"))


@pytest.mark.parametrize(
    "inputs",
    [
        {},
        {"use_cache": False},
        {"attention_mask": PADDING["left"]},
        {"position_ids": POSITIONS, "cu_seq_lens_q": CU_SEQ_LENS, "cu_seq_lens_k": CU_SEQ_LENS, "use_cache": False},
    ],
    ids=["default", "no-cache", "padded", "cu"],
)
@torch.no_grad()
def test_a_graph_without_positions_or_with_cu_seq_lens_has_no_search(inputs):
    ours = twins()[0]
    expected = ours(tokens(), **inputs).logits
    found = ops_of_graphs(ours)
    assert_same(ours(tokens(), **inputs).logits, expected)
    assert found == [["attention"] * 2]


@pytest.mark.parametrize("inputs", [{"output_attentions": True}, {"is_causal": False}], ids=lambda x: next(iter(x)))
def test_options_of_the_attention(inputs):
    ours, stock = twins()
    ours(tokens(), **inputs)  # transformers installs its hooks under a lock
    ours.compile(backend="aot_eager", fullgraph=True)
    assert_documents_are_apart(ours, stock, DOCUMENTS, position_ids=POSITIONS, **inputs)


def test_autocast_and_dropout():
    ours = twins(switch=by_name, attention_dropout=0.3)[0].train()
    reference = copy.deepcopy(ours)
    ours.compile(fullgraph=True, backend="eager")
    for model in (ours, reference):
        torch.manual_seed(0)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(tokens(), labels=tokens(), position_ids=POSITIONS).loss
        loss.backward()
    torch.testing.assert_close(gradients(ours), gradients(reference))


def test_a_static_cache_whose_length_only_the_device_knows():
    ours, stock = twins()
    cache, reference = hf.in_place(StaticCache(ours.config, 32)), StaticCache(ours.config, 32)
    cache.early_initialization(2, 2, 64, torch.float32, DEVICE)
    with torch.no_grad():
        expected = [ours(tokens(), position_ids=POSITIONS, **{CACHE: reference}).logits for _ in range(2)]
    ours.compile(fullgraph=True, backend="eager")
    assert_documents_are_apart(ours, stock, DOCUMENTS, position_ids=POSITIONS, **{CACHE: cache})
    with torch.no_grad():
        assert_same(ours(tokens(), position_ids=POSITIONS, **{CACHE: cache}).logits, expected[1])


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("inputs", [{}, {"cu_seq_lens_q": CU_SEQ_LENS, "cu_seq_lens_k": CU_SEQ_LENS}])
def test_the_fallback_reads_its_documents_outside_cuda_graphs(inputs, fallback):  # noqa: F811
    ours, stock = twins()
    found = ops_of_graphs(ours)
    assert_documents_are_apart(ours, stock, DOCUMENTS, position_ids=POSITIONS, **inputs)
    [ops] = found
    for name in (*ops, f"{ops[-1]}_backward"):
        assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.granite_swa, name).default.tags


@SWITCHES
@torch.no_grad()
def test_an_exported_program_takes_other_documents(switch):
    ours, stock = twins(switch=switch)
    inputs = {"position_ids": SLOTS[:, :13].repeat(2, 1), "attention_mask": PADDING["ones"], "use_cache": False}
    program = torch.export.export(ours, (tokens(),), inputs).module()
    assert_same(program(tokens(), **inputs).logits, stock(tokens()).logits)
    assert_documents_are_apart(program, stock, DOCUMENTS, backward=False, **inputs | {"position_ids": POSITIONS})


@pytest.mark.gpu
@SWITCHES
@torch.no_grad()
def test_a_captured_forward_finds_the_documents_of_each_replay(switch):
    (ours, stock), ids, positions = twins(switch=switch), tokens(), POSITIONS.flip(0)
    graph, logits = captured(lambda: ours(ids, position_ids=positions, use_cache=False).logits)
    positions.copy_(POSITIONS)
    graph.replay()
    assert_same(logits, stock(ids, position_ids=POSITIONS, use_cache=False).logits)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("masked", "length", "message"), [(True, 13, "position_ids restart"), (False, 200, "too many short documents")]
)
@torch.no_grad()
def test_a_captured_forward_asserts_what_it_cannot_serve(masked, length, message, recorded):
    if recorded is None:
        pytest.skip("on a real GPU, a failed assertion ends the CUDA context")
    ours, ids, positions = twins()[0], tokens(1, length), SLOTS[:, :length].clone()
    mask = torch.ones_like(ids) if masked else None
    graph, _ = captured(lambda: ours(ids, position_ids=positions, attention_mask=mask, use_cache=False).logits)
    positions %= 2
    with pytest.raises(RuntimeError, match=message):
        graph.replay()


def test_flops_counted_on_fake_tensors_are_those_of_a_dense_batch():
    ours, ids, totals = twins()[0], tokens(), []
    for inputs in ({}, {"position_ids": POSITIONS}):
        with FakeTensorMode(allow_non_fake_inputs=True) as mode, FlopCounterMode(display=False) as counter:
            inputs = {name: mode.from_tensor(x) for name, x in inputs.items()}
            ours(ids, labels=ids, **inputs).loss.backward()
        totals.append(sum(x for op, x in counter.get_flop_counts()["Global"].items() if "granite_swa" in str(op)))
    assert totals[0] == totals[1] > 0
