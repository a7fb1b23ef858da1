"""`torch.export` of a model."""

import copy

import pytest
import torch
from torch.fx._pytree import _deregister_pytree_flatten_spec
from torch.utils import _pytree as pytree
from transformers import DynamicCache, StaticCache
from transformers.exporters.exporter_dynamo import register_pytree_node
from transformers.integrations.executorch import register_dynamic_cache_export_support

from granite_swa_kernels import hf

from .test_caches import cache_of
from .tiny import CACHE, DEVICE, assert_same, by_name, generate, tokens, twins


@pytest.fixture
def cache_kind(request):
    """transformers has two ways to make a cache an input of a program, and each registers for the whole process."""
    kind, cache_class = ("static", StaticCache) if request.param == "exporter-static" else ("dynamic", DynamicCache)
    if request.param == "executorch":
        register_dynamic_cache_export_support()
    else:
        register_pytree_node(cache_class)
    yield kind
    pytree._deregister_pytree_node(cache_class)
    if request.param == "executorch":
        _deregister_pytree_flatten_spec(cache_class)


@pytest.mark.parametrize(
    ("cache_kind", "switch", "strict"),
    [
        ("executorch", hf.enable, False),
        ("executorch", hf.enable, True),
        ("executorch", by_name, False),
        ("exporter", hf.enable, False),
        ("exporter-static", hf.enable, False),
    ],
    indirect=["cache_kind"],
)
@torch.no_grad()
def test_a_step_on_the_cache_that_the_model_returned(cache_kind, switch, strict):
    ours, stock = twins(switch=switch)
    options = {"cache_implementation": cache_kind, **({"max_cache_len": 20} if cache_kind == "static" else {})}
    first, second = (generate(ours, tokens(), max_new_tokens=3, **options) for _ in range(2))
    ids, expected = first.sequences, stock(first.sequences).logits[:, -1:]
    step = {"input_ids": ids[:, -1:], "position_ids": torch.tensor([[15]], device=DEVICE), "use_cache": True}
    program = torch.export.export(ours, (), step | {CACHE: cache_of(first)}, strict=strict).module()
    for cache in (copy.deepcopy(cache_of(first)), cache_of(second)):
        assert_same(program(**step, **{CACHE: cache}).logits, expected)
    with torch.enable_grad():
        logits = program(**step, **{CACHE: copy.deepcopy(cache_of(first))}).logits
        assert_same(logits, expected)
        with pytest.raises(NotImplementedError, match="no gradient"):
            logits.sum().backward()
    if cache_kind == "dynamic":
        compiled = torch.compile(program, backend="eager")
        assert_same(compiled(**step, **{CACHE: copy.deepcopy(cache_of(first))}).logits, expected)
    assert_same(ours(**step, **{CACHE: cache_of(first)}).logits, expected)
