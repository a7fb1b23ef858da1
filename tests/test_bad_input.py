"""Every argument of every public function and op meets the same junk, and the command line its own."""

import inspect
import math
import re

import pytest
import torch

from granite_swa_kernels import apply_rope, attention, attention_varlen, attention_with_kvcache, merge_attention
from granite_swa_kernels.cli.main import main
from granite_swa_kernels.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

OPS = torch.ops.granite_swa
Q, K, SINKS, LSE = torch.ones(2, 5, 10, 16), torch.ones(2, 5, 2, 16), torch.ones(10), torch.ones(2, 10, 5)
CU, TABLE, CACHE = torch.tensor([0, 2, 5]), torch.ones(32, 8), torch.zeros(2, 32, 2, 16)
DENSE = {"q": Q, "k": K, "v": K}
PACKED = {"q": Q[0], "k": K[0], "v": K[0], "cu_seqlens_q": CU, "cu_seqlens_k": CU}
CACHED = DENSE | {"k_cache": CACHE, "v_cache": CACHE}
ROPE = {"q": Q, "k": K, "cos": TABLE[None, :5], "sin": TABLE[None, :5]}
MERGE = {"outs": [Q, Q], "lses": [LSE, LSE], "sinks": SINKS}
FUNCTIONS = {
    attention: DENSE,
    attention_varlen: PACKED,
    attention_with_kvcache: CACHED | {"cache_seqlens": 3},
    merge_attention: MERGE,
    apply_rope: ROPE,
    flash_attn_func: DENSE,
    flash_attn_varlen_func: PACKED | {"max_seqlen_q": 3, "max_seqlen_k": 3},
    flash_attn_with_kvcache: CACHED | {"cache_seqlens": 3, "rotary_cos": TABLE, "rotary_sin": TABLE},
}
OP_ARGUMENTS = {
    OPS.attention: DENSE | {"dropout_p": 0.5, "seed": CU[0]},
    OPS.attention_backward: DENSE | {"out": Q, "lse": LSE, "dout": Q, "dropout_p": 0.5, "seed": CU[0]},
    OPS.attention_with_kvcache: CACHED | {"length": 3, "ring": False},
    OPS.merge_attention: MERGE,
    OPS.rope: ROPE | {"inverse": False},
}
TENSORS = [torch.tensor(0.5), torch.ones(3), torch.ones(2, 5, 10, 16, 1), Q.cfloat(), torch.zeros(7, 0).long()]
OTHERS = ["text", [0.5], K.numpy(), math.nan]
NOT_DENSE = [K.to_sparse(), torch.nested.as_nested_tensor(K, layout=torch.jagged)]
# These are ignored, or only asked whether they are true.
FREE = "max_seqlen_.|return_.*|deterministic|rotary_interleaved"
# What the messages call an argument, where that is not its name.
NAMES = {
    "learnable_sink": "sinks",
    "s_aux": "sinks",
    "softmax_scale": "scale",
    "q_offsets": "q_offset",
    "lengths": "cache_seqlens",
}


def assert_refused(function, arguments, pattern):
    """The caches start as zeros and the new tokens are ones, so a write would show."""
    arguments = {name: x.clone() if x is CACHE else x for name, x in arguments.items()}
    caches = [x for x in arguments.values() if torch.is_tensor(x) and x.shape == CACHE.shape]
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=pattern):
        function(**arguments)
    assert not any(cache.any() for cache in caches)


def named(name):
    return rf"\b({name}|{NAMES.get(name, name)})\b"


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_junk_in_any_argument_is_named(function):
    good = FUNCTIONS[function]
    for name in inspect.signature(function).parameters:
        flash_flag = "flash" in function.__name__ and name in ("causal", "num_splits")
        if not re.fullmatch(FREE, name) and not flash_flag:
            for junk in TENSORS + OTHERS + NOT_DENSE * torch.is_tensor(good.get(name)):
                assert_refused(function, good | {name: junk}, named(name))


@pytest.mark.parametrize("op", OP_ARGUMENTS, ids=lambda op: op.__name__)
def test_junk_in_any_tensor_of_an_op_is_named(op):
    """The schema turns away what is no tensor."""
    schema = op.default._schema.arguments
    good = {x.name: "auto" if x.name == "backend" else None for x in schema} | OP_ARGUMENTS[op]
    op(**{name: x.clone() if name.endswith("_cache") else x for name, x in good.items()})
    for argument in (x for x in schema if "Tensor" in str(x.type)):
        for junk in TENSORS:
            junk = [junk, junk] if "List" in str(argument.type) else junk
            # One `cu_seqlens` is enough to make the call a packed one, which q then does not fit.
            assert_refused(op, good | {argument.name: junk}, named("q" if "cu_" in argument.name else argument.name))


@pytest.mark.parametrize("function", [attention, attention_with_kvcache], ids=lambda function: function.__name__)
@pytest.mark.parametrize("options", [{"scale": -1e39}, {"softcap": 1e39}, {"softcap": 1e-40}], ids=str)
def test_factors_that_float32_cannot_hold(options, function):
    assert_refused(function, FUNCTIONS[function] | options, r"scale, softcap and their ratio may be at most 1e\+38")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench", "invalid choice: 'bench'"),
        ("check --only windows", "--only: invalid choice: 'windows'"),
        ("check --timeout 0", "--timeout: must be a positive number of seconds, got '0'"),
        ("info --all", "unrecognized arguments: --all"),
        ("demo --new-tokens -3", "--new-tokens: must be a whole number"),
        ("demo --tokens 1000000000000", "--tokens: may be at most 268435456"),
        ("tune --budget nan", "--budget: must be a positive number of seconds, got 'nan'"),
        ("tune --timeout soon", "--timeout: .*'soon'"),
        ("tune --classes window/d96/16bit", "--classes: invalid choice"),
    ],
)
def test_bad_command_lines(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert re.search(message, capsys.readouterr().err)
