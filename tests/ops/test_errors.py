"""Bad input raises an error that names the argument and its values."""

import math

import numpy as np
import pytest
import torch

from granite_swa_kernels import attention, attention_varlen, merge_attention

Q, K, SINKS = torch.randn(2, 5, 10, 16), torch.randn(2, 7, 2, 16), torch.randn(10)
LSE, CU = torch.randn(2, 10, 5), torch.tensor([0, 2, 5])
ONE = torch.zeros(1, 1, 1, 16)

# (arguments that replace good ones, the error, a pattern of its message)
DENSE = [
    ({"q": Q.numpy()}, TypeError, "q must be a tensor, got ndarray"),
    ({"v": None}, TypeError, "v must be a tensor, got NoneType"),
    ({"q": Q[0]}, ValueError, r"q must be \[batch, tokens, heads, head dim\], got shape \[5, 10, 16\]"),
    ({"q": Q.long()}, TypeError, "q must have dtype .* got torch.int64"),
    ({"k": K.half()}, TypeError, "k must have dtype torch.float32, got torch.float16"),
    ({"v": K.to("meta")}, ValueError, "v is on meta, .* on cpu"),
    ({"q": Q[..., :12], "k": K[..., :12]}, ValueError, "q's head dim must be a multiple of 8 up to 256, got 12"),
    ({"v": K.repeat(1, 1, 1, 17)}, ValueError, "v's head dim .* got 272"),
    ({"k": K[..., :8]}, ValueError, "same head dim, got 16 and 8"),
    ({"q": Q[:1]}, ValueError, "same batch size, got 1 and 2"),
    ({"v": K[:, :6]}, ValueError, r"k and v .* \[2, 7, 2, 16\] and \[2, 6, 2, 16\]"),
    ({"q": Q.transpose(1, 2), "k": K.transpose(1, 2), "v": K.transpose(1, 2)}, ValueError, "5 heads .* k's 7"),
    ({"k": K[:, :, :0], "v": K[:, :, :0]}, ValueError, "10 heads .* k's 0"),
    ({"k": ONE.expand(2, 2**28 + 1, 2, 16)}, ValueError, "k may have at most 268435456 tokens, got 268435457"),
    ({"q": ONE.expand(2, 2**28, 10, 16)}, ValueError, "q's tokens times its heads per key head"),
    ({"sinks": torch.zeros(20)}, ValueError, r"sinks must have shape \[10\].* got \[20\]"),
    ({"sinks": SINKS.long()}, TypeError, "sinks must have dtype .* got torch.int64"),
    ({"sinks": SINKS.to("meta")}, ValueError, "sinks is on meta"),
    ({"sinks": 0.5}, TypeError, "sinks must be a tensor, got float"),
    ({"window": 0}, ValueError, "window .* at least 1, or None, got 0"),
    ({"window": -1}, ValueError, "window .* got -1"),
    ({"window": (127, 0)}, TypeError, r"window must be an integer, got \(127, 0\)"),
    ({"window": 4.0}, TypeError, "window must be an integer, got 4.0"),
    ({"window": True}, TypeError, "window must be an integer, got True"),
    ({"scale": math.nan}, ValueError, "scale must be finite, got nan"),
    ({"scale": torch.tensor(0.5)}, TypeError, "scale must be a number, got tensor"),
    ({"causal": None}, TypeError, "causal must be True or False, got None"),
    ({"key_mask": torch.ones(2, 7)}, TypeError, "key_mask must have dtype torch.bool, got torch.float32"),
    ({"key_mask": torch.ones(2, 5).bool()}, ValueError, r"key_mask must have shape \[2, 7\], got \[2, 5\]"),
    ({"key_mask": [[True] * 7] * 2}, TypeError, "key_mask must be a tensor, got list"),
    ({"q_offset": 1.5}, TypeError, "q_offset must be an integer, got 1.5"),
    ({"q_offset": 2**31}, ValueError, "q_offset must be between .* got 2147483648"),
    ({"q_offset": torch.zeros(2)}, TypeError, "q_offset must have dtype .* got torch.float32"),
    ({"q_offset": CU}, ValueError, r"q_offset must have shape \[\] or \[2\], got \[3\]"),
    ({"dropout_p": 1}, ValueError, "dropout_p must be at least 0 and below 1, got 1"),
    ({"dropout_p": -0.1}, ValueError, "dropout_p .* got -0.1"),
    ({"dropout_p": None}, TypeError, "dropout_p must be a number, got None"),
    ({"softcap": 0}, ValueError, "softcap must be positive and finite, or None, got 0"),
    ({"backend": "flash"}, ValueError, "backend must be one of 'auto', 'eager'.* got 'flash'"),
    ({"backend": None}, TypeError, "backend must be a string, got None"),
]
PACKED = [
    ({"q": Q}, ValueError, r"q must be \[tokens, heads, head dim\], got shape \[2, 5, 10, 16\]"),
    ({"cu_seqlens_q": [0, 2, 5]}, TypeError, "cu_seqlens_q must be a tensor, got list"),
    ({"cu_seqlens_k": None}, TypeError, "cu_seqlens_k must be a tensor, got NoneType"),
    ({"cu_seqlens_q": CU.float()}, TypeError, "cu_seqlens_q must have dtype .* got torch.float32"),
    ({"cu_seqlens_q": CU[:0]}, ValueError, r"cu_seqlens_q must have shape \[sequences \+ 1\], got \[0\]"),
    ({"cu_seqlens_k": CU[:2]}, ValueError, r"cu_seqlens_k must have shape \[3\], got \[2\]"),
    ({"cu_seqlens_k": CU.to("meta")}, ValueError, "cu_seqlens_k is on meta"),
]
MERGE = [
    ({"outs": torch.stack([Q, Q])}, TypeError, "outs must be a list or tuple of tensors, got Tensor"),
    ({"lses": [LSE, None]}, TypeError, r"lses\[1\] must be a tensor, got NoneType"),
    ({"outs": [], "lses": []}, ValueError, "at least 1, got 0 and 0"),
    ({"lses": [LSE]}, ValueError, "equal length.* got 2 and 1"),
    ({"outs": [Q[0, 0]] * 2}, ValueError, r"outs\[0\] must be .* got shape \[10, 16\]"),
    ({"outs": [Q, Q[:, :4]]}, ValueError, r"outs\[1\] must have shape \[2, 5, 10, 16\], got \[2, 4, 10, 16\]"),
    ({"lses": [LSE, LSE.mT]}, ValueError, r"lses\[1\] must have shape \[2, 10, 5\], got \[2, 5, 10\]"),
    ({"lses": [LSE.half(), LSE]}, TypeError, r"lses\[0\] must have dtype torch.float32, got torch.float16"),
    ({"sinks": SINKS[:5]}, ValueError, r"sinks must have shape \[10\].* got \[5\]"),
]
GOOD = {
    attention: {"q": Q, "k": K, "v": K, "sinks": SINKS},
    attention_varlen: {"q": Q[0], "k": K[0], "v": K[0], "cu_seqlens_q": CU, "cu_seqlens_k": CU},
    merge_attention: {"outs": [Q, Q], "lses": [LSE, LSE], "sinks": SINKS},
}


@pytest.mark.parametrize(
    ("function", "changes", "error", "message"),
    [
        pytest.param(function, *case, id=f"{function.__name__}-{'-'.join(case[0])}")
        for function, cases in ((attention, DENSE), (attention_varlen, PACKED), (merge_attention, MERGE))
        for case in cases
    ],
)
def test_bad_argument(function, changes, error, message):
    with pytest.raises(error, match=message):
        function(**GOOD[function] | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"left": -1}, "left must be at least 0, or None, got -1"),
        ({"dropout_p": 0.5}, "dropout_p=0.5 needs a seed"),
        ({"q": Q[0], "k": K[0], "v": K[0], "cu_seqlens_q": CU}, "must be given together"),
        ({"q": Q[0], "k": K[0], "v": K[0], "cu_seqlens_q": CU, "cu_seqlens_k": CU, "q_offset": 0}, "do not apply"),
        ({"dout": Q[:, :4]}, r"dout must have shape \[2, 5, 10, 16\], got \[2, 4, 10, 16\]"),
        ({"dlse": LSE.mT}, r"dlse must have shape \[2, 10, 5\], got \[2, 5, 10\]"),
    ],
)
def test_the_ops_check_their_own_arguments(changes, message):
    op = torch.ops.granite_swa.attention_backward.default
    good = dict.fromkeys(argument.name for argument in op._schema.arguments)
    good |= {"out": Q, "lse": LSE, "dout": Q, "q": Q, "k": K, "v": K, "dropout_p": 0.0, "backend": "auto"}
    with pytest.raises(ValueError, match=message):
        op(**good | changes)


def test_a_named_backend_never_falls_back(kernel_backend, device):
    q, k = Q.double().to(device), K.double().to(device)
    with pytest.raises(RuntimeError, match=f"backend='{kernel_backend}' cannot run this call"):
        attention(q, k, k, backend=kernel_backend)


def test_numpy_scalars_and_ints_for_floats():
    expected = attention(Q, K, K, window=3, q_offset=1, scale=0.25, softcap=2.0)
    options = {"window": np.int64(3), "q_offset": np.int32(1), "scale": np.float32(0.25), "softcap": 2, "dropout_p": 0}
    assert torch.equal(attention(Q, K, K, **options), expected)


def test_a_window_of_any_size():
    assert torch.equal(attention(Q, K, K, window=10**30), attention(Q, K, K))


def test_max_seqlen_is_accepted_and_not_needed():
    good = GOOD[attention_varlen]
    assert torch.equal(attention_varlen(**good, max_seqlen_q=3, max_seqlen_k=torch.tensor(3)), attention_varlen(**good))
