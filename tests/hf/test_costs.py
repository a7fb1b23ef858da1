"""No tensor is S x S, and no layer of an enabled model reads from the device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.masking_utils import create_masks_for_generate

from granite_swa_kernels import hf
from granite_swa_kernels.ops import attention as ops

from .test_generation import CACHES
from .test_other_models import EXPERTS
from .test_packing import DOCUMENTS, POSITIONS, assert_documents_are_apart
from .tiny import CACHE, DEVICE, by_name, generate, tokens, twins

LENGTH = 1536
SLOTS = torch.arange(LENGTH, device=DEVICE)[None]
CU_SEQ_LENS = torch.tensor([0, 1000, LENGTH], device=DEVICE)
INPUTS = {
    "plain": {},
    "padded": {"attention_mask": SLOTS >= 100},
    "padded-positions": {"attention_mask": SLOTS >= 100, "position_ids": SLOTS},
    "packed": {"position_ids": SLOTS % 1000},
    "packed-no-cache": {"position_ids": SLOTS % 1000, "use_cache": False},
    "packed-padded": {"position_ids": SLOTS % 1000, "attention_mask": SLOTS < 1500},
    "cu_seq_lens": {"cu_seq_lens_q": CU_SEQ_LENS, "cu_seq_lens_k": CU_SEQ_LENS},
    "cu_seq_lens-ones": {"cu_seq_lens_q": CU_SEQ_LENS, "cu_seq_lens_k": CU_SEQ_LENS, "attention_mask": SLOTS >= 0},
    "packed-bidirectional": {"position_ids": SLOTS % 1000, "is_causal": False},
}
SWITCHES = pytest.mark.parametrize("switch", [hf.enable, by_name])
READS = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "masked_select")


class Watch(TorchDispatchMode):
    """Sees every op but those inside the attention ops, which have tests of their own."""

    def __init__(self, model, part=""):
        super().__init__()
        self.layer = None
        self.reading_layers = []
        self.reads = 0
        self.largest = 0
        self.packed = set()
        for index, layer in enumerate(model.model.layers):
            layer = layer.get_submodule(part)
            layer.register_forward_pre_hook(lambda *_, index=index: setattr(self, "layer", index))
            layer.register_forward_hook(lambda *_: setattr(self, "layer", None))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is ops.attention:
            self.packed.add(args[0].ndim == 3)
        if func.overloadpacket.__name__ in READS:
            self.reads += 1
            self.reading_layers += [] if self.layer is None else [self.layer]
        self.largest = max([self.largest] + [x.numel() for x in tree_leaves(result) if torch.is_tensor(x)])
        return result


@pytest.mark.parametrize("case", INPUTS)
@SWITCHES
def test_a_training_step(case, switch):
    model, _ = twins(switch=switch)
    ids = tokens(1, LENGTH)
    with Watch(model) as watch:
        model(ids, labels=ids, **INPUTS[case]).loss.backward()
    assert watch.largest == LENGTH * 10 * 64 < LENGTH**2  # q
    assert watch.reading_layers == [] or switch is by_name
    assert watch.packed == {case.startswith(("packed", "cu_seq_lens"))}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@SWITCHES
def test_generation(cache, switch):
    model, _ = twins(switch=switch)
    with Watch(model) as watch:
        generate(model, tokens(1, LENGTH), attention_mask=(SLOTS >= 100).long(), cache_implementation=cache)
    assert watch.largest < LENGTH**2
    assert watch.reading_layers == ([0, 1] if switch is by_name else [])


@pytest.mark.parametrize("model_type", ["granitemoe_swa", "gpt_oss", "qwen3"])
def test_other_models(model_type):
    model, _ = twins(model_type, use_sliding_window=True, **EXPERTS)
    with Watch(model, part="self_attn") as watch:  # their experts do read
        model(tokens(1, 13), position_ids=SLOTS[:, :13] % 5)
    assert (watch.reading_layers, watch.packed) == ([], {True})


def test_under_the_name_alone_only_the_first_layer_of_each_type_searches():
    model, _ = twins(switch=by_name, num_hidden_layers=4, layer_types=["full_attention", "sliding_attention"] * 2)
    with Watch(model) as watch:
        model(tokens(1, 13), position_ids=SLOTS[:, :13] % 5)
    assert set(watch.reading_layers) == {0, 1}


def test_masks_built_without_positions_leave_the_search_to_the_layers():
    ours, stock = twins(switch=by_name)
    embeds = ours.model.embed_tokens(tokens())
    masks = create_masks_for_generate(ours.config, embeds, torch.ones_like(POSITIONS), None)
    assert_documents_are_apart(ours, stock, DOCUMENTS, attention_mask=masks, position_ids=POSITIONS)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@SWITCHES
@torch.no_grad()
def test_a_decode_step_reads_nothing_even_before_the_layers(cache, switch):
    model, _ = twins(switch=switch)
    inputs = {CACHE: CACHES[cache](model.config)}
    model(tokens(length=3), **inputs)
    with Watch(model) as watch:
        model(tokens(length=1), position_ids=SLOTS[:, 3:4], **inputs)
    assert watch.reads == 0
