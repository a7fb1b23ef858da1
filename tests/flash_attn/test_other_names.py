"""The packed functions, `s_aux` and `bert_padding`."""

import pytest
import torch

from granite_swa_kernels import flash_attn, oracle
from granite_swa_kernels.flash_attn import flash_attn_interface
from granite_swa_kernels.flash_attn.bert_padding import index_first_axis, pad_input, unpad_input
from tests.support import padding_mask, random_call

CU = torch.tensor([0, 9, 18], dtype=torch.int32)
PACKED = {
    "flash_attn_qkvpacked_func": lambda qkv: (qkv,),
    "flash_attn_kvpacked_func": lambda qkv: (qkv[:, :, 0], qkv[:, :, 1:]),
    "flash_attn_varlen_qkvpacked_func": lambda qkv: (qkv.flatten(0, 1), CU, 9),
    "flash_attn_varlen_kvpacked_func": lambda qkv: (qkv.flatten(0, 1)[:, 0], qkv.flatten(0, 1)[:, 1:], CU, CU, 9, 9),
}


@pytest.mark.parametrize("name", PACKED)
def test_packed_functions(name):
    call, function = random_call("cpu", torch.float32, (2, 9), heads=(2, 2), dim=8), getattr(flash_attn, name)
    qkv, sinks = torch.stack(call.inputs[:3], 2).requires_grad_(), call.sinks.clone().requires_grad_()
    out = function(*PACKED[name](qkv), 0.0, 0.3, True, window_size=(3, 0), s_aux=sinks).view_as(call.q)
    out.backward(call.dout)
    results = dict(zip(("dq", "dk", "dv"), qkv.grad.unbind(2), strict=True), out=out, dsinks=sinks.grad)
    oracle.check(results, *call.inputs, dout=call.dout, scale=0.3, window=4)
    assert function is getattr(flash_attn_interface, name)
    with pytest.raises(ValueError, match=r"kv must be \[.*tokens, [23], heads, head dim\], got shape"):
        function(*PACKED[name](qkv[:, :, :2]))


def test_s_aux_is_the_sinks():
    q, k, v, sinks = random_call("cpu", torch.float32, (2, 9), dim=8).inputs
    oracle.check({"out": flash_attn.flash_attn_with_kvcache(q, k, v, causal=True, s_aux=sinks)}, q, k, v, sinks)
    with pytest.raises(ValueError, match="two names for the sinks"):
        flash_attn.flash_attn_func(q, k, v, s_aux=sinks, learnable_sink=sinks)


def test_unpadding_around_attention_is_a_key_mask():
    mask = padding_mask(9, (0, 9), (4, 9), (0, 2), (0, 0))
    call = random_call("cpu", torch.float32, (4, 9), dim=8, key_mask=mask).replace(dlse=None)
    call.dout *= mask[:, :, None, None]
    q, k, v = (x.clone().requires_grad_() for x in call.inputs[:3])
    packed_q, indices, cu, longest, used = unpad_input(q, mask.long())
    assert (cu.tolist(), cu.dtype, longest, used.tolist()) == ([0, 9, 14, 16, 16], torch.int32, 9, [9, 5, 2, 0])
    packed = (index_first_axis(x.flatten(0, 1), indices) for x in (k, v))
    out = flash_attn.flash_attn_varlen_func(packed_q, *packed, cu, cu, longest, longest, causal=True, s_aux=call.sinks)
    out = pad_input(out, indices, 4, 9)
    out.backward(call.dout)
    call.check({"dq": q.grad, "dk": k.grad, "dv": v.grad})
    torch.testing.assert_close(out, call.run("eager")["out"] * mask[:, :, None, None])


def test_unused_tokens_are_packed_but_not_counted():
    used, unused = padding_mask(4, (0, 2), (0, 1)), padding_mask(4, (2, 3), (0, 0))
    tokens, _, cu, longest, counts = unpad_input(torch.arange(8).view(2, 4, 1), used, unused)
    assert (tokens[:, 0].tolist(), cu.tolist(), longest, counts.tolist()) == ([0, 1, 2, 4], [0, 3, 4], 3, [2, 1])
    with pytest.raises(ValueError, match=r"attention_mask must have shape \[2, 4\], got \[2, 3\]"):
        unpad_input(torch.ones(2, 4, 1), used[:, :3])


def test_bert_padding_hands_on_einops():
    einops = pytest.importorskip("einops")
    from granite_swa_kernels.flash_attn.bert_padding import rearrange, repeat

    assert (rearrange, repeat) == (einops.rearrange, einops.repeat)
