"""Packed batches against each document run alone through stock eager."""

import pytest
import torch
from transformers import DataCollatorWithFlattening, DynamicCache, StaticCache
from transformers.masking_utils import create_masks_for_generate

from granite_swa_kernels import hf

from .test_other_models import EXPERTS
from .tiny import CACHE, DEVICE, assert_same, assert_same_step, by_name, gradients, rows, tokens, twins

pytestmark = pytest.mark.parametrize("switch", [hf.enable, by_name])

POSITIONS = rows("0123456001234", "0123401234567")
DOCUMENTS = [(0, 0, 7), (0, 7, 8), (0, 8, 13), (1, 0, 5), (1, 5, 13)]  # row, start, end
CU_SEQ_LENS = torch.tensor([0, 7, 8, 13, 18, 26], dtype=torch.int32, device=DEVICE)


def assert_documents_are_apart(ours, stock, documents, backward=True, **inputs):
    ids = tokens()
    logits = ours(ids, **inputs).logits
    actual = torch.cat([logits[row, start:end] for row, start, end in documents])
    alone = {"is_causal": inputs.get("is_causal", True), "use_cache": False}
    expected = torch.cat([stock(ids[row, None, start:end], **alone).logits[0] for row, start, end in documents])
    assert_same(actual, expected)
    if backward:
        actual.square().mean().backward()
        expected.square().mean().backward()
        assert_same(gradients(ours), gradients(stock))


@pytest.mark.parametrize(
    "inputs",
    [
        {},
        {"use_cache": False},
        {"attention_mask": torch.ones_like(POSITIONS)},
        {"is_causal": False},
        {"output_attentions": True},
        {"cu_seq_lens_q": CU_SEQ_LENS, "cu_seq_lens_k": CU_SEQ_LENS},
        {"cu_seq_lens_q": CU_SEQ_LENS, "cu_seq_lens_k": CU_SEQ_LENS, "attention_mask": torch.ones_like(POSITIONS)},
    ],
    ids=["default", "no-cache", "ones", "bidirectional", "weights", "cu", "cu-ones"],
)
def test_positions_that_restart(inputs, switch):
    assert_documents_are_apart(*twins(switch=switch), DOCUMENTS, position_ids=POSITIONS, **inputs)


@pytest.mark.parametrize("use_cache", [False, True])
def test_cu_seq_lens_without_positions(use_cache, switch):
    ours, stock = twins(switch=switch, layer_rope_theta=[0, 0])
    inputs = {"cu_seq_lens_q": CU_SEQ_LENS, "cu_seq_lens_k": CU_SEQ_LENS, "use_cache": use_cache}
    assert_documents_are_apart(ours, stock, DOCUMENTS, **inputs)


def test_one_row_of_positions_for_the_whole_batch(switch):
    documents = [(row, *span) for row in (0, 1) for span in ((0, 5), (5, 13))]
    assert_documents_are_apart(*twins(switch=switch), documents, position_ids=POSITIONS[1:])


def test_packing_with_padding_around_and_between_documents(switch):
    assert_documents_are_apart(
        *twins(switch=switch),
        [(0, 2, 8), (0, 8, 11), (1, 0, 5), (1, 7, 13)],
        position_ids=rows("0001234501200", "0123400012345"),
        attention_mask=rows("0011111111100", "1111100111111"),
    )


@torch.no_grad()
def test_a_static_cache_new_and_reset(switch):
    ours, stock = twins(switch=switch)
    cache = StaticCache(ours.config, 32)
    for _ in range(2):
        assert_documents_are_apart(ours, stock, DOCUMENTS, backward=False, position_ids=POSITIONS, **{CACHE: cache})
        cache.reset()


def test_gradient_checkpointing(switch):
    ours, stock = twins(switch=switch)
    ours.gradient_checkpointing_enable()
    mask = torch.ones_like(POSITIONS)
    assert_documents_are_apart(ours.train(), stock, DOCUMENTS, position_ids=POSITIONS, attention_mask=mask)


def test_the_flattening_collator(switch):
    ours, stock = twins(switch=switch)
    texts = [tokens(1, length) for length in (7, 2, 9)]
    batch = DataCollatorWithFlattening(return_flash_attn_kwargs=True)([{"input_ids": x[0].tolist()} for x in texts])
    batch = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in batch.items()}
    total = sum(stock(x, labels=x).loss * (x.shape[1] - 1) for x in texts)
    assert_same(ours(**batch).loss, total / 15)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize(("model_type", "causal"), [("granite_swa", True), ("granite_swa", False), ("gpt_oss", True)])
def test_positions_that_jump_forward_split_only_where_stock_eager_splits(model_type, causal, use_cache, switch):
    positions, models = torch.arange(13, device=DEVICE)[None], twins(model_type, switch=switch, **EXPERTS)
    positions[:, 6:] += 20
    assert_same_step(*models, tokens(), position_ids=positions, use_cache=use_cache, is_causal=causal)


def test_positions_that_a_hook_supplies(switch):
    ours, stock = twins(switch=switch)
    ours.model.register_forward_pre_hook(lambda _, x, y: (x, y | {"position_ids": POSITIONS}), with_kwargs=True)
    assert_documents_are_apart(ours, stock, DOCUMENTS)


@torch.no_grad()
def test_a_later_forward_sees_the_whole_cache_as_stock_eager_does(switch):
    def second_forward(model):
        cache = {CACHE: DynamicCache(config=model.config)}
        model(tokens(), **cache)
        return model(tokens(), position_ids=POSITIONS, **cache).logits

    assert_same(*map(second_forward, twins(switch=switch)))


@pytest.mark.parametrize(
    "inputs",
    [{}, {"attention_mask": torch.ones_like(POSITIONS)}, {"use_cache": False}],
    ids=["default", "ones", "none"],
)
@pytest.mark.parametrize(
    "texts",
    [("0123333456789", "0123456789999"), ("0112233445566", "0000000000000"), ("3444444444445", "0123456788899")],
)
def test_positions_that_repeat_give_stock_eagers_results(texts, inputs, switch):
    assert_same_step(*twins(switch=switch), tokens(), position_ids=rows(*texts), **inputs)


@pytest.mark.parametrize(
    ("positions", "mask", "spans"),
    [
        ("2345623452345", None, [(0, 5), (5, 9), (9, 13)]),
        ("7890123450123", None, [(0, 3), (3, 9), (9, 13)]),
        ("0123456345678", None, [(0, 7), (7, 13)]),
        ("0012345601230", None, [(0, 1), (1, 8), (8, 12), (12, 13)]),
        ("2222345223456", None, [(0, 1), (1, 2), (2, 3), (3, 7), (7, 8), (8, 13)]),
        ("0122234011123", None, [(0, 7), (7, 13)]),
        ("0123400001234", None, [(0, 5), (8, 13)]),
        ("0122301200000", None, [(0, 5), (5, 8)]),
        ("0012012344444", None, [(0, 1), (1, 4), (4, 9)]),
        ("2345611234567", "1111100111111", [(0, 5), (7, 13)]),
        ("1234500123456", "1111100111111", [(0, 5), (7, 13)]),
        ("5678900345678", "1111100111111", [(0, 5), (7, 13)]),
        ("0000123456789", "1001111111111", [(0, 1), (3, 13)]),
    ],
)
@torch.no_grad()
def test_documents_stay_apart_however_they_are_numbered_or_padded(positions, mask, spans, switch):
    ours, stock = twins(switch=switch)
    ids, positions = tokens(1), rows(positions)
    logits = ours(ids, position_ids=positions, attention_mask=mask and rows(mask)).logits
    for start, end in spans:
        assert_same(logits[:, start:end], stock(ids[:, start:end], position_ids=positions[:, start:end]).logits)


@pytest.mark.parametrize("text", ["0001234567899", "3345678999999", "0112300123456"])
@torch.no_grad()
def test_positions_that_may_or_may_not_be_documents_are_refused_until_told(text, switch):
    ours, stock = twins(switch=switch)
    ids, positions, whole = tokens(1), rows(text), CU_SEQ_LENS.new_tensor([0, 13])
    with pytest.raises(ValueError, match="documents of one token or tokens that share a position"):
        ours(ids, position_ids=positions)
    told = ours(ids, position_ids=positions, cu_seq_lens_q=whole, cu_seq_lens_k=whole)
    assert_same(told.logits, stock(ids, position_ids=positions).logits)
    # transformers' own rule applies without a cache or a mask, and none after the first forward.
    assert_same(*(model(ids, position_ids=positions, use_cache=False).logits for model in (ours, stock)))
    later = [model(ids, position_ids=positions, **{CACHE: getattr(model(ids), CACHE)}) for model in (ours, stock)]
    assert_same(later[0].logits, later[1].logits)


@torch.no_grad()
def test_masks_built_beforehand_serve_forwards_with_other_documents(switch):
    ours, stock = twins(switch=switch)
    masks = create_masks_for_generate(ours.config, torch.zeros(1, 13, 0, device=DEVICE), None, None)
    positions = torch.arange(13, device=DEVICE).repeat(2, 1)
    assert_same(ours(tokens(), attention_mask=masks, position_ids=positions).logits, stock(tokens()).logits)
    inputs = {"attention_mask": masks, "position_ids": positions.copy_(POSITIONS)}
    assert_documents_are_apart(ours, stock, DOCUMENTS, backward=False, **inputs)


def test_a_hole_inside_a_packed_document_is_refused(switch):
    ours, _ = twins(switch=switch)
    with pytest.raises(ValueError, match="hole inside a document"):
        ours(tokens(), position_ids=POSITIONS, attention_mask=rows("1110111111111", "1111111111111"))


def test_cu_seq_lens_with_padding_or_a_used_cache_is_refused(switch):
    ours, _ = twins(switch=switch)
    packed = {"cu_seq_lens_q": CU_SEQ_LENS, "cu_seq_lens_k": CU_SEQ_LENS}
    with pytest.raises(ValueError, match="attention_mask that has padding"):
        ours(tokens(), attention_mask=rows("1111111111110", "1111111111111"), **packed)
    cache = {CACHE: DynamicCache(config=ours.config)}
    ours(tokens(), **cache)
    with pytest.raises(NotImplementedError, match="cu_seq_lens_q only with no cache or a new one"):
        ours(tokens(), **cache, **packed)
