"""`scaled_dot_product_attention` against torch's."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from granite_swa_kernels import attention, scaled_dot_product_attention
from tests.support import random_call

KEYS = torch.tensor([[1, 1, 1, 1, 1, 0, 0], [1, 0, 1, 1, 0, 1, 1]]).bool()
CASES = {  # the shapes of query and key before the head dim
    "plain": ((2, 4, 5), (2, 4, 7), {"scale": 0.2}),
    "causal, fewer queries": ((2, 4, 5), (2, 4, 7), {"is_causal": True}),
    "causal, more queries": ((2, 4, 9), (2, 4, 7), {"is_causal": True}),
    "groups": ((2, 4, 7), (2, 2, 7), {"is_causal": True, "enable_gqa": True}),
    "broadcast keys": ((2, 4, 5), (1, 1, 7), {}),
    "broadcast queries": ((1, 5), (2, 4, 7), {}),
    "no queries": ((2, 4, 0), (2, 4, 7), {"attn_mask": KEYS[:, None, None].expand(2, 4, 0, 7)}),
    "padding": ((2, 4, 5), (2, 4, 7), {"attn_mask": KEYS[:, None, None]}),
    "expanded padding": ((2, 4, 5), (2, 4, 7), {"attn_mask": KEYS[:, None, None].expand(2, 4, 5, 7)}),
    "one mask for all": ((2, 4, 5), (2, 4, 7), {"attn_mask": KEYS[1:]}),
    "no batch": ((4, 5), (4, 7), {"attn_mask": KEYS[1:]}),
    "no heads": ((5,), (7,), {"attn_mask": KEYS[1:]}),
    "two batch axes": ((3, 2, 4, 5), (2, 4, 7), {"attn_mask": KEYS[:, None, None]}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_gives_what_torch_gives(case):
    q_shape, k_shape, options = CASES[case]
    inputs = [torch.randn(*shape, 8, dtype=torch.float64, requires_grad=True) for shape in (q_shape, k_shape, k_shape)]
    ours, theirs = scaled_dot_product_attention(*inputs, **options), F.scaled_dot_product_attention(*inputs, **options)
    torch.testing.assert_close(ours, theirs)
    dout = torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, dout) for out in (ours, theirs)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("causal", [True, False])
def test_sinks_a_window_a_softcap_and_padding_in_one_graph(causal, device, half):
    options = {"window": 3, "softcap": 2.0}
    call = random_call(device, half, (2, 5), (2, 7), dim=64, causal=causal, q_offset=0, key_mask=KEYS, **options)
    compiled = torch.compile(scaled_dot_product_attention, backend="aot_eager", fullgraph=True, dynamic=True)
    heads_first, mask = [x.transpose(1, 2).contiguous() for x in call.inputs[:3]], KEYS[:, None, None].to(device)
    out = compiled(*heads_first, mask, 0.0, causal, enable_gqa=True, sinks=call.sinks, **options)
    call.replace(dlse=None).check({"out": out.transpose(1, 2)})


def test_it_copies_nothing():
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.extend([] if func.is_view else [str(func)])
            return func(*args, **kwargs or {})

    seen, x = [], torch.randn(2, 4, 7, 8)
    with Ops():
        scaled_dot_product_attention(x, x, x, KEYS[0], is_causal=True)
    assert seen == ["granite_swa.attention.default"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attn_mask": torch.zeros(7)}, "must be bool, got torch.float32. Give causality as is_causal=True"),
        ({"attn_mask": torch.ones(7, 7).tril().bool()}, "the same for every head and query.* is_causal=True"),
        ({"attn_mask": KEYS}, r"shape \[2, 7\], which does not broadcast to \[2, 4, 7, 7\]"),
        (dict.fromkeys(("key", "value"), torch.zeros(2, 2, 7, 8)), "key has 2, which needs enable_gqa=True"),
        (
            dict.fromkeys(("key", "value"), torch.zeros(2, 3, 7, 8)),
            r"key has 3, which does not divide.* \[batch, heads",
        ),
        ({"value": torch.zeros(2, 4, 6, 8)}, r"same heads and tokens, got \[4, 7\] and \[4, 6\]"),
        ({"sinks": torch.zeros(7)}, r"shape \[4\].* The layout here is \[batch, heads, tokens, head dim\]$"),
        ({"value": torch.zeros(8)}, r"must be \[..., tokens, head dim\]"),
        ({"value": None}, "value must be a tensor"),
    ],
)
def test_what_it_cannot_do_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        scaled_dot_product_attention(**dict.fromkeys(("query", "key", "value"), torch.zeros(2, 4, 7, 8)) | options)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_are_refused():
    x = torch.nested.nested_tensor([torch.zeros(4, 3, 8), torch.zeros(4, 5, 8)])
    with pytest.raises(TypeError, match="query must be a dense tensor"):
        scaled_dot_product_attention(x, x, x)


def test_attention_recognises_torchs_layout_by_the_sinks():
    x = torch.zeros(2, 4, 7, 8)
    with pytest.raises(ValueError, match=r"seems to have its heads first.* scaled_dot_product_attention"):
        attention(x, x, x, torch.zeros(4))
    with pytest.raises(ValueError, match=r"got \[3\]$"):
        attention(x, x, x, torch.zeros(3))
