"""The functions on DTensors, against the same calls on whole tensors."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from granite_swa_kernels import apply_rope, attention, attention_varlen, scaled_dot_product_attention
from tests.distributed import ranks


def compare(mesh, function, shapes, placements, silent=True, compiled=False):
    """`silent` says that the forward pass needs no communication."""
    whole = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    shards = [distribute_tensor(x.detach(), mesh, placements).requires_grad_() for x in whole[:3]]
    shards += [distribute_tensor(x.detach(), mesh, [Replicate()] * 2).requires_grad_() for x in whole[3:]]
    with CommDebugMode() as messages:
        out = function(*shards)
    assert (messages.get_total_counts() == 0) == silent
    assert not silent or out.placements == tuple(placements)
    if compiled:
        out = torch.compile(function, backend="aot_eager", fullgraph=True)(*shards)
    results = out.full_tensor(), function(*whole)
    torch.testing.assert_close(*results)
    found, expected = (torch.autograd.grad(x.square().sum(), y) for x, y in zip(results, (shards, whole), strict=True))
    torch.testing.assert_close([x.full_tensor() for x in found], list(expected))


def _on_four_ranks():
    mesh, mask, cu = init_device_mesh("cpu", (2, 2)), torch.rand(3, 6) < 0.8, torch.tensor([0, 2, 6])
    dense = (3, 6, 4, 8), (3, 6, 2, 8), (3, 6, 2, 8), (4,)
    cos, sin = torch.randn(2, 6, 4, dtype=torch.float64)

    def layer(q, k, v, sinks):
        return attention(*apply_rope(q, k, cos, sin), v, sinks, window=3, key_mask=mask)

    def packed(q, k, v, sinks):
        return attention_varlen(q, k, v, cu, cu, sinks)

    def heads_first(q, k, v, sinks):
        return scaled_dot_product_attention(q, k, v, mask[:, None, None], is_causal=True, sinks=sinks)

    compare(mesh, layer, dense, [Shard(0), Shard(2)])
    compare(mesh, layer, dense, [Shard(0), Shard(0)])  # one rank has no sequence
    compare(mesh, layer, dense, [Shard(2), Shard(2)], silent=False)  # four shards would split the two groups
    compare(mesh, layer, dense, [Shard(1), Replicate()], silent=False)
    compare(mesh, packed, [shape[1:] for shape in dense[:3]] + [(4,)], [Replicate(), Shard(1)])
    compare(mesh, heads_first, [*[(3, 4, 6, 8)] * 3, (4,)], [Shard(0), Shard(1)], compiled=True)

    alike = distribute_tensor(torch.randn(1, 9, 1, 8).repeat(2, 1, 2, 1), mesh, [Shard(0), Shard(2)])
    dropped = ranks.gathered(attention(alike, alike, alike, dropout_p=0.5).to_local().sum().item())
    assert len(set(dropped)) == 4
    with torch.autocast("cpu"):
        assert attention(alike, alike, alike.bfloat16()).to_local().dtype == torch.bfloat16
    with pytest.raises(TypeError, match="k is a DTensor and q is not"):
        attention(alike.full_tensor(), alike, alike)
    with pytest.raises(ValueError, match=r"sinks must have shape \[2\]"):
        attention(alike, alike, alike, torch.zeros(1))
    with pytest.raises(TypeError, match="sinks is a DTensor and q is not"):
        attention(*[alike.to_local()] * 3, distribute_tensor(torch.zeros(2), mesh, [Replicate(), Shard(0)]))


def test_sharded_sequences_and_heads():
    ranks.run(4, _on_four_ranks)
