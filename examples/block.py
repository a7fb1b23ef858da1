"""Trains plain PyTorch blocks with sinks under torch.compile and FSDP2, on GPUs if there are any, or else on CPUs:

torchrun --standalone --nproc-per-node 2 examples/block.py
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from granite_swa_kernels import scaled_dot_product_attention

VOCABULARY, HEADS, HEAD_DIM, TOKENS = 256, 2, 64, 256
WIDTH = HEADS * HEAD_DIM


class Block(nn.Module):
    def __init__(self, window: int | None) -> None:
        super().__init__()
        self.window, self.sinks = window, nn.Parameter(torch.zeros(HEADS))
        self.norm, self.qkv, self.out = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        heads = scaled_dot_product_attention(q, k, v, is_causal=True, sinks=self.sinks, window=self.window)
        return x + self.out(heads.transpose(1, 2).flatten(2))


device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))

torch.manual_seed(0)  # Every rank starts from the same weights.
blocks = [Block(window=128), Block(window=None)]
model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Flatten(0, 1), nn.Linear(WIDTH, VOCABULARY))
precision = MixedPrecisionPolicy(torch.bfloat16 if device == "cuda" else None, reduce_dtype=torch.float32)
for block in blocks:
    block.compile()
for module in (*blocks, model):
    fully_shard(module, mesh=mesh, mp_policy=precision)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

torch.manual_seed(dist.get_rank())  # Each rank draws its own sequences, which count upwards from a random token.
for step in range(10):
    ids = ((torch.randint(VOCABULARY, (2, 1)) + torch.arange(TOKENS + 1)) % VOCABULARY).to(device)
    loss = nn.functional.cross_entropy(model(ids[:, :-1]).float(), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    sinks = blocks[0].sinks.full_tensor()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}, first sink {sinks[0].item():+.4f}")
dist.destroy_process_group()
