"""No tensor is S x S, and no layer reads from the device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from granite_swa_kernels import hf, ops

from .tiny import DEVICE, by_name, generate, tokens, twins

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
}
READS = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "masked_select")


class Watch(TorchDispatchMode):
    """Sees every op but those inside the attention ops, which have tests of their own."""

    def __init__(self, model):
        super().__init__()
        self.layer = None
        self.reading_layers = []
        self.largest = 0
        self.packed = set()
        for index, layer in enumerate(model.model.layers):
            layer.register_forward_pre_hook(lambda *_, index=index: setattr(self, "layer", index))
            layer.register_forward_hook(lambda *_: setattr(self, "layer", None))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is ops.attention:
            self.packed.add(args[0].ndim == 3)
        if self.layer is not None and func.overloadpacket.__name__ in READS:
            self.reading_layers.append(self.layer)
        self.largest = max([self.largest] + [x.numel() for x in tree_leaves(result) if torch.is_tensor(x)])
        return result


@pytest.mark.parametrize("case", INPUTS)
def test_a_training_step(case):
    model, _ = twins()
    ids = tokens(1, LENGTH)
    with Watch(model) as watch:
        model(ids, labels=ids, **INPUTS[case]).loss.backward()
    assert watch.largest == LENGTH * 10 * 64 < LENGTH**2  # q
    assert watch.reading_layers == []
    assert watch.packed == {case.startswith(("packed", "cu_seq_lens"))}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(cache):
    model, _ = twins()
    with Watch(model) as watch:
        generate(model, tokens(1, LENGTH), attention_mask=(SLOTS >= 100).long(), cache_implementation=cache)
    assert watch.largest < LENGTH**2
    assert watch.reading_layers == []


@pytest.mark.parametrize(("switch", "readers"), [(hf.enable, set()), (by_name, {0, 1})])
def test_the_name_alone_reads_in_one_layer_of_each_type_and_never_while_decoding(switch, readers):
    model, _ = twins(switch=switch, num_hidden_layers=4, layer_types=["full_attention", "sliding_attention"] * 2)
    counts = []
    for new_tokens in (1, 4):
        with Watch(model) as watch:
            generate(model, tokens(), max_new_tokens=new_tokens)
        assert set(watch.reading_layers) == readers
        counts.append(len(watch.reading_layers))
    assert counts == [len(readers)] * 2
