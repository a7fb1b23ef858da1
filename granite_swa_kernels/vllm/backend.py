"""vLLM's attention backend over `attention_with_kvcache`. What is not declared here, vLLM refuses at start-up."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm import envs
from vllm._custom_ops import reshape_and_cache_flash
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from ..api import attention_with_kvcache
from ..backends.problem import FP8, HEAD_DIMS
from . import NAME

FP8_NAMES = ("fp8", "fp8_e4m3")
# Tokens and requests: one long request, and as many requests as tokens.
WARM_UP = [(4**n, 1) for n in range(7)] + [(4**n, 4**n) for n in range(1, 6)]


@dataclass
class GraniteSWAMetadata:
    """vLLM's own buffers, which it refills before it replays a graph. No length is known to the host."""

    query_start_loc: Tensor  # [B + 1]
    seq_lens: Tensor  # [B], with this step's tokens
    block_table: Tensor  # [B, max_pages]


class GraniteSWAMetadataBuilder(AttentionMetadataBuilder[GraniteSWAMetadata]):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: AttentionSpec, *args: Any, **kwargs: Any) -> None:
        if kv_cache_spec.head_size_v != kv_cache_spec.head_size:
            raise NotImplementedError(f"{NAME} needs keys and values of one head size")
        super().__init__(kv_cache_spec, *args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> GraniteSWAMetadata:
        batch = common_attn_metadata
        if batch.causal is not True:  # Prefix language models say so only here, first in the warm-up.
            raise NotImplementedError(f"{NAME} has only causal attention")
        return GraniteSWAMetadata(batch.query_start_loc, batch.seq_lens, batch.block_table_tensor)

    def update_draft_decode_metadata(self, metadata: GraniteSWAMetadata) -> None:
        """Nothing was derived from the buffers."""


class _Views(NamedTuple):
    cache: Tensor  # [pages, Hkv, page, 2 * D], in any order in memory
    stored: tuple[Tensor, ...]  # K and V, each [pages, page, Hkv, D]. vLLM holds FP8 as bytes.
    typed: tuple[Tensor, ...]


class GraniteSWAImpl(AttentionImpl[GraniteSWAMetadata]):
    _kv_view_cache: _Views | None = None  # vLLM resets an attribute of this name when it frees a cache
    _warm = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if alibi_slopes is not None:
            raise NotImplementedError(f"{NAME} has no ALiBi")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.window, self.softcap = float(scale), sliding_window, float(logits_soft_cap or 0) or None
        self.kv_cache_dtype, self.quantised, self.sinks = kv_cache_dtype, kv_cache_dtype in FP8_NAMES, sinks
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)

    def do_kv_cache_update(
        self, layer: AttentionLayer, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """Not the op's own append: only `slot_mapping` says which tokens are padding, or a dummy run's."""
        k_cache, v_cache = self._views(kv_cache).stored
        reshape_and_cache_flash(
            key, value, k_cache, v_cache, slot_mapping, self.kv_cache_dtype, layer._k_scale, layer._v_scale
        )

    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: GraniteSWAMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # the profiling run, which has no cache
            return output.zero_()
        if not self._warm:
            self._warm_up(layer, query, kv_cache, attn_metadata)
        return self._attend(layer, query, kv_cache, attn_metadata, output)

    def _warm_up(self, layer: AttentionLayer, query: Tensor, kv_cache: Tensor, batch: GraniteSWAMetadata) -> None:
        """Compiles the kernels that vLLM's warm-up misses. The op picks them by shapes, so empty requests will do."""
        for tokens, requests in WARM_UP:
            zeros = batch.seq_lens.new_zeros(requests + 1)
            table = batch.block_table.new_zeros(requests, batch.block_table.shape[1])
            q, out = query.new_empty(2, tokens, *query.shape[1:])
            self._attend(layer, q, kv_cache, GraniteSWAMetadata(zeros, zeros[:-1], table), out)
        self._warm = True

    def _attend(
        self, layer: AttentionLayer, query: Tensor, kv_cache: Tensor, batch: GraniteSWAMetadata, output: Tensor
    ) -> Tensor:
        k_cache, v_cache = self._views(kv_cache).typed
        return attention_with_kvcache(
            query,
            k_cache,
            v_cache,
            batch.seq_lens,
            self.sinks,
            cu_seqlens_q=batch.query_start_loc,
            block_table=batch.block_table,
            window=self.window,
            scale=self.scale,
            softcap=self.softcap,
            k_scale=layer._k_scale if self.quantised else None,
            v_scale=layer._v_scale if self.quantised else None,
            out=output,
            batch_invariant=self.batch_invariant,
        )

    def _views(self, kv_cache: Tensor) -> _Views:
        """Kept, because making them takes longer than all else that the plugin does in a step."""
        if self._kv_view_cache is None or self._kv_view_cache.cache is not kv_cache:
            stored = kv_cache.transpose(1, 2).chunk(2, -1)
            typed = tuple(x.view(FP8) for x in stored) if self.quantised else stored
            self._kv_view_cache = _Views(kv_cache, stored, typed)
        return self._kv_view_cache


class GraniteSWABackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *FP8_NAMES]
    forward_includes_kv_cache_update = False
    supports_kv_cache_update_bypass = True

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[GraniteSWAImpl]:
        return GraniteSWAImpl

    @staticmethod
    def get_builder_cls() -> type[GraniteSWAMetadataBuilder]:
        return GraniteSWAMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(HEAD_DIMS)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return capability.major >= 8 and not current_platform.is_rocm()

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any
    ) -> str | None:
        if envs.VLLM_BATCH_INVARIANT and dtype == torch.float32:
            return "batch invariance needs a bfloat16 or float16 model"
        if kv_cache_dtype in FP8_NAMES:  # V would start at an odd address, and the op would copy the cache.
            return "an FP8 cache needs a head size that is a multiple of 16" if head_size % 16 else None
        if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
            return f"a {kv_cache_dtype} cache needs a {kv_cache_dtype} model, and this one is {dtype}"
        return None
