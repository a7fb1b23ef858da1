"""The ways in which one text can reach the ops. Each returns the `out` and `lse` of its tokens, by token and head."""

import dataclasses
import itertools
import math
import random

import torch
import torch.nn.functional as F

from granite_swa_kernels import attention, attention_varlen, attention_with_kvcache
from tests.caches import FP8
from tests.support import poisoned_allocations


@dataclasses.dataclass
class Text:
    q: torch.Tensor  # [tokens, heads, dim]
    k: torch.Tensor
    v: torch.Tensor
    options: dict  # of every call
    fp8: bool = False
    page_size: int = 16

    def __len__(self):
        return len(self.q)

    def other(self, tokens):
        """A neighbour."""
        return dataclasses.replace(self, **{n: torch.randn(tokens, *x.shape[1:]).to(x) for n, x in self.tensors()})

    def tensors(self):
        return ("q", self.q), ("k", self.k), ("v", self.v)

    def caches(self, *shape):
        """Full of NaN, and the options that go with them."""
        dtype = FP8 if self.fp8 else self.q.dtype
        scales = {"k_scale": 0.011, "v_scale": 0.013} if self.fp8 else {}
        return *(x.new_full((*shape, *x.shape[1:]), math.nan).to(dtype) for x in (self.k, self.v)), scales


def random_text(device, dtype, tokens, *, heads=(5, 1), dim=64, fp8=False, page_size=16, **options):
    q, k, v = (torch.randn(tokens, count, dim).to(device, dtype) for count in (heads[0], heads[1], heads[1]))
    options |= {"sinks": 2 + 2 * torch.randn(heads[0]).to(device), "return_lse": True}
    return Text(q, k, v, options, fp8, page_size)


def whole(text, draw=None):
    out, lse = attention(*(x[None].detach().requires_grad_() for _, x in text.tensors()), **text.options)
    return out[0].detach(), lse[0].T.detach()


def _padded(texts, before, slots):
    """A batch of q, k and v, and its mask. The keys of padding are NaN."""
    margins = [(left, slots - left - len(text)) for text, left in zip(texts, before, strict=True)]
    q, k, v = (
        torch.stack([F.pad(getattr(t, n), (0, 0, 0, 0, *m), value=fill) for t, m in zip(texts, margins, strict=True)])
        for n, fill in (("q", 0), ("k", math.nan), ("v", math.nan))
    )
    return q, k, v, ~k[:, :, 0, 0].isnan()


def padded(text, draw):
    left, right = draw.randrange(1, 150), draw.randrange(40)
    q, k, v, mask = _padded([text.other(draw.randrange(1, 99)), text], [0, left], left + len(text) + right)
    out, lse = attention(q, k, v, key_mask=mask, **text.options)
    return out[1, left : left + len(text)], lse[1].T[left : left + len(text)]


def packed(text, draw):
    texts = [text.other(draw.randrange(1, 150)), text, text.other(draw.randrange(9))]
    cu = torch.tensor([0, *map(len, texts)], device=text.q.device).cumsum(0).int()
    out, lse = attention_varlen(*(torch.cat([getattr(t, n) for t in texts]) for n in "qkv"), cu, cu, **text.options)
    return out[cu[1] : cu[2]], lse.T[cu[1] : cu[2]]


def _cuts(tokens, draw, short, long):
    """Long steps, each followed by a few short ones."""
    cuts = [0]
    while cuts[-1] < tokens:
        for sizes in (long, *[short] * draw.randrange(1, 4)):
            cuts.append(min(cuts[-1] + draw.choice(sizes), tokens))
    return [slice(*ends) for ends in itertools.pairwise(dict.fromkeys(cuts))]


def continued(text, draw):
    """`attention` on the keys so far, as with a growing cache."""
    results = [
        attention(text.q[None, new], text.k[None, : new.stop], text.v[None, : new.stop], **text.options)
        for new in _cuts(len(text), draw, (1, 2, 3), range(40, 500))
    ]
    return torch.cat([out[0] for out, _ in results]), torch.cat([lse[0].T for _, lse in results])


def generated(text, draw):
    """In a left-padded batch, on a ring if there is a window and else on a contiguous cache."""
    left, window = draw.randrange(1, 150), text.options.get("window")
    q, k, v, mask = _padded([text.other(left + len(text)), text], [0, left], left + len(text))
    *caches, options = text.caches(2, window + draw.randrange(9) if window else left + len(text) + draw.randrange(99))
    options |= {"ring": bool(window), "key_mask": mask[:, : left + draw.randrange(2)]} | text.options
    results = []
    for new in _cuts(left + len(text), draw, (1, 2, 3), range(40, 500)):
        length = torch.tensor(new.start, device=q.device)
        results.append(attention_with_kvcache(q[:, new], *caches, length, k=k[:, new], v=v[:, new], **options))
    return torch.cat([out[1] for out, _ in results])[left:], torch.cat([lse[1].T for _, lse in results])[left:]


def served(text, draw):
    """On shuffled pages, in packed calls beside requests that prefill, decode and pause."""
    texts = [text.other(len(text) + 99), text, text.other(99), text.other(300)]
    width = len(texts[0]) // text.page_size + 1
    *caches, options = text.caches(len(texts) * width, text.page_size)
    table = torch.tensor(draw.sample(range(len(texts) * width), len(texts) * width), device=text.q.device)
    options |= {"block_table": table.view(len(texts), width).int()} | text.options
    lengths, results = [0] * len(texts), []
    for own in _cuts(len(text), draw, (1, 1, 2, 4), range(20, 500)):
        steps = [
            slice(n, min(n + draw.choice((0, 1, 1, 3, own.stop - own.start)), len(t)))
            for n, t in zip(lengths, texts, strict=True)
        ]
        steps[1] = own
        q, k, v = (torch.cat([getattr(t, n)[new] for t, new in zip(texts, steps, strict=True)]) for n in "qkv")
        cu = table.new_tensor([0, *(new.stop - new.start for new in steps)]).cumsum(0).int()
        out, lse = attention_with_kvcache(q, *caches, cu.new_tensor(lengths), k=k, v=v, cu_seqlens_q=cu, **options)
        results.append((out[cu[1] : cu[2]], lse.T[cu[1] : cu[2]]))
        lengths = [new.stop for new in steps]
    return tuple(map(torch.cat, zip(*results, strict=True)))


ON_CACHES = generated, served
WAYS = padded, packed, continued, *ON_CACHES


def run(way, text, seed):
    with poisoned_allocations():
        return way(text, random.Random(seed))


def differing(results, expected):
    """The tokens in which any bit differs."""
    unequal = [
        (a.contiguous().view(torch.uint8) != b.contiguous().view(torch.uint8)).flatten(1).any(1)
        for a, b in zip(results, expected, strict=True)
    ]
    return (unequal[0] | unequal[1]).nonzero()[:, 0].tolist()
