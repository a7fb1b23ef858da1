"""What is measured, and the least work that it takes."""

import itertools
import math
import random
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import torch
from torch import Tensor

# The kinds of measurement, and the passes of each. "inference" is a forward under no_grad; "both" is a forward and
# its backward; "chain" is that for one of CHAIN_LAYERS layers that feed each other and share one backward call.
PASSES = {
    "time": ("inference", "forward", "backward", "both", "chain"),
    "stack": ("inference", "forward", "backward", "both"),
    "rope": ("inference", "forward", "backward", "both"),
    "host": ("inference", "forward", "backward", "both", "chain"),
    "changing": ("inference", "forward", "both", "chain"),
    "held": ("inference", "forward", "backward", "both"),
    "first-call": ("forward", "backward"),
    "count": ("forward", "backward"),
    "cache": ("step", "chunk", "call"),
    "cache-count": ("step", "chunk"),
    "serving": ("single", "drafts", "prefill-chunk", "mix"),
    "serving-count": ("single", "drafts", "prefill-chunk", "mix"),
    "model": ("train", "prefill", "decode"),
    "library": ("pipeline", "batching", "lora", "sft"),
}
NEW_TOKENS = {"step": 1, "chunk": 16, "call": 1}  # of a pass on a cache; "call" is the host's time for a step
QUERIES = {"single": 1, "drafts": 4, "prefill-chunk": 2048, "mix": 1024}  # the most of a sequence in a serving row
LONGEST_RAGGED = 8192
BACKWARD_PASSES = ("backward", "both", "chain", "train")
CHAIN_LAYERS = 12
HELD_SMS = 8
BATCH_LAYOUTS = ("dense", "padded", "packed", "ragged")


class Unsupported(Exception):
    """The implementation does not cover this case."""


@dataclass(frozen=True)
class Model:
    name: str
    heads: int
    kv_heads: int
    dim: int
    layers: int
    full_layers: int
    mlp: int = 0  # 0 for mixtures of experts, of which only the attention is measured
    vocabulary: int = 0

    def windows(self, window: int | None) -> list[int | None]:
        """Each layer's window, with the full layers spread evenly."""
        return [None if i * self.full_layers % self.layers < self.full_layers else window for i in range(self.layers)]


MODELS = {
    model.name: model
    for model in (
        Model("2b", 20, 4, 128, layers=24, full_layers=6, mlp=8192, vocabulary=100352),
        Model("3b", 20, 4, 64, layers=28, full_layers=8),
        Model("gpt-oss", 64, 8, 64, layers=24, full_layers=12),
        Model("2b-slice", 20, 4, 128, layers=2, full_layers=1, mlp=1024, vocabulary=1024),
        # One key head of the slice: eager attention can train it at 8,192 tokens in a CPU's memory.
        Model("2b-group", 5, 1, 128, layers=2, full_layers=1, mlp=1024, vocabulary=1024),
    )
}


@dataclass(frozen=True)
class Case:
    """One set of inputs. They depend on these fields alone, so every implementation gets the same ones."""

    kind: str
    model: Model
    # "dense"; "padded" on the left; "packed", documents of up to `length` tokens in one row; or "ragged", `batch`
    # documents of median `length` in one row. A cache is "dense", "paged" or "fp8". In a serving row it may also be
    # "ragged", or "skewed": one sequence of `length` tokens, and others of a hundredth of that.
    layout: str
    batch: int
    length: int
    window: int | None
    device: str

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.device == "cuda" or self.kind.endswith("count") else torch.float32

    @property
    def scale(self) -> float:
        return float(self.model.dim**-0.5)

    @property
    def packed(self) -> bool:
        return self.layout in ("packed", "ragged")

    @property
    def shape(self) -> tuple[int, int]:
        """The leading dimensions of q, k and v."""
        return (1, self.documents[-1].stop) if self.packed else (self.batch, self.length)

    @property
    def windows(self) -> list[int | None]:
        """The window of each attention layer that one call runs."""
        return self.model.windows(self.window) if self.kind in ("stack", "model") else [self.window]

    @cached_property
    def documents(self) -> list[range]:
        """The tokens of each sequence, numbered through the flattened batch. Padding belongs to none."""
        draw, length, total = random.Random(0).randint, self.length, self.batch * self.length
        if self.layout == "ragged":  # Log-normal, with a mean of 1.5 times the median.
            logs = (NormalDist(0, 0.9).inv_cdf((i + 0.5) / self.batch) for i in range(self.batch))
            lengths = random.Random(0).sample([math.ceil(length * math.exp(x)) for x in logs], self.batch)
            return [range(*pair) for pair in itertools.pairwise(itertools.accumulate(lengths, initial=0))]
        if self.layout == "packed":
            edges = [0]
            while edges[-1] < total:
                edges.append(min(total, edges[-1] + draw(1 + length // 64, length)))
            return [range(*pair) for pair in itertools.pairwise(edges)]
        most = length // 2 if self.layout == "padded" else 0
        return [range(start + draw(most // 8, most), start + length) for start in range(0, total, length)]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.documents))

    @property
    def segments(self) -> list[int]:
        """Cumulative lengths in which padding counts as sequences of its own.

        A kernel for packed input then runs a padded batch in place, without the copies that unpadding takes.
        """
        return sorted({0, *(edge for document in self.documents for edge in (document.start, document.stop))})

    @property
    def longest(self) -> int:
        return max(stop - start for start, stop in itertools.pairwise(self.segments))

    def require_one_length(self) -> None:
        """For whatever makes a mask or a plan for this shape before it is timed."""
        if self.kind == "changing":
            raise Unsupported("it is set up for one length")

    def cu_seqlens(self) -> Tensor:
        return torch.tensor(self.segments, dtype=torch.int32, device=self.device)

    def key_mask(self) -> Tensor:
        mask = torch.zeros(self.shape, dtype=torch.bool)
        for document in self.documents:
            mask.view(-1)[document.start : document.stop] = True
        return mask.to(self.device)

    def first_keys(self) -> Tensor:
        """The first key of its row that each query sees, [B or 1, S]. Padding sees only itself."""
        rows, tokens = self.shape
        first = torch.arange(rows * tokens, dtype=torch.int32)
        for document in self.documents:
            first[document.start : document.stop].sub_((self.window or tokens) - 1).clamp_(min=document.start)
        return (first % tokens).view(rows, tokens)[: 1 if self.layout == "dense" else rows].to(self.device)

    def sinks(self) -> Tensor:
        """Distinct, and large enough to change the result at every length."""
        return torch.linspace(1, 9, self.model.heads, device=self.device)

    def visible(self, pass_: str) -> int:
        """The tokens of a sequence that a pass on a cache sees."""
        return min(self.length, (self.window or self.length) + NEW_TOKENS[pass_] - 1)

    @cached_property
    def cached(self) -> list[int]:
        """The tokens of each sequence in a serving row."""
        if self.layout == "skewed":
            return [self.length] + [self.length // 100 + 1] * (self.batch - 1)
        return [min(len(x), LONGEST_RAGGED) if self.layout == "ragged" else self.length for x in self.documents]

    def queries(self, pass_: str) -> list[int]:
        """In a mix, the first sequence and every eighth after it have a chunk, and the others one token."""
        draw, counts = random.Random(self.batch * self.length), [QUERIES[pass_]] * self.batch
        if pass_ == "mix":
            counts = [1 if i % 8 else round(33 * (most / 33) ** draw.random()) for i, most in enumerate(counts)]
        return list(map(min, counts, self.cached))

    def seen(self, pass_: str) -> list[int]:
        """The tokens of each sequence that a serving row reads."""
        sequences = zip(self.cached, self.queries(pass_), strict=True)
        return [min(length, (self.window or length) + queries - 1) for length, queries in sequences]

    def work(self, pass_: str) -> tuple[int, int]:
        """The useful FLOPs of one call, and the fewest bytes that it must move."""
        if pass_ in ("both", "chain"):
            forward, backward = self.work("forward"), self.work("backward")
            return forward[0] + backward[0], forward[1] + backward[1]
        if self.kind == "model" and pass_ in PASSES["model"]:
            return self._model_work(pass_)
        model, size = self.model, self.dtype.itemsize
        token_bytes = 2 * model.kv_heads * model.dim * (1 if self.layout == "fp8" else size)
        if pass_ in QUERIES:
            sequences = zip(self.cached, queries := self.queries(pass_), strict=True)
            pairs = sum(_pairs(length, self.window) - _pairs(length - n, self.window) for length, n in sequences)
            hidden = model.heads * model.dim
            return 4 * pairs * hidden, sum(self.seen(pass_)) * token_bytes + 2 * sum(queries) * hidden * size
        if pass_ in NEW_TOKENS:
            pairs = _pairs(self.length, self.window) - _pairs(self.length - NEW_TOKENS[pass_], self.window)
            return 4 * self.batch * pairs * model.heads * model.dim, self.batch * self.visible(pass_) * token_bytes
        pairs = sum(_pairs(len(document), window) for window in self.windows for document in self.documents)
        matmuls, q_sized, k_sized = (5, 3, 4) if pass_ == "backward" else (2, 2, 2)
        if self.kind == "rope":  # RoPE reads and writes q and k, or their gradients.
            q_sized, k_sized = q_sized + 2, k_sized + 2
        lse = 0 if pass_ == "inference" else 4 * model.heads
        token_bytes = (q_sized * model.heads + k_sized * model.kv_heads) * model.dim * size + lse
        return 2 * matmuls * pairs * model.heads * model.dim, token_bytes * self.tokens * len(self.windows)

    def _model_work(self, pass_: str) -> tuple[int, int]:
        """Matrix products and attention; weights, optimiser state and cached keys. Activations are left out."""
        model, size = self.model, self.dtype.itemsize
        hidden, kv = model.heads * model.dim, model.kv_heads * model.dim
        body, head = model.layers * hidden * (2 * hidden + 2 * kv + 3 * model.mlp), hidden * model.vocabulary
        weights = (body + head) * size
        if pass_ == "train":  # Two reads of the weights, a write of the gradients, and AdamW's seven passes.
            return 6 * (body + head) * self.tokens + self.work("both")[0], 10 * weights
        if pass_ == "prefill":
            return 2 * (body * self.tokens + head * self.batch) + self.work("inference")[0], weights
        keys = self.batch * sum(min(window or self.length, self.length) for window in self.windows)
        return 2 * (body + head) * self.batch + 4 * hidden * keys, weights + 2 * kv * size * keys


def _pairs(length: int, window: int | None) -> int:
    """The visible (query, key) pairs of one sequence."""
    width = min(window or length, length)
    return width * length - width * (width - 1) // 2
