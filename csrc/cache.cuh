// Where a token lies in the cache, how FP8 is read and written, and the append.
#pragma once

#include <cuda_fp8.h>

#include "piece.cuh"
#include "ptx.cuh"

namespace granite_swa {

using Fp8 = __nv_fp8_e4m3;
template <class C>
constexpr bool kIsFp8 = std::is_same_v<C, Fp8>;
template <class C>
constexpr int kChunk = 16 / sizeof(C);  // elements in 16 bytes

// A token's row: in a page of the cache, among the new tokens, or nowhere.
struct alignas(8) KVRow {
  static constexpr int kHidden = -1, kNew = -2;
  int page, row;
};

// One key head of one sequence. Its tokens before `length` are in the cache, and those from there to `end` are new.
struct KVSequence {
  int batch, head, length, end;
  int new_begin;  // the first new token's row of k and v
  bool bad;  // whether this thread has met a length or a page that the cache cannot have

  // A bad one counts as empty, and stores nothing.
  __device__ KVSequence(const Params& p, const Piece& piece)
      : batch(piece.batch), head(int(blockIdx.x) % p.heads), new_begin(piece.q_begin), bad(piece.end == kBad) {
    end = max(piece.end, 0), length = max(end - new_tokens(p, piece.q_end - piece.q_begin), 0);
  }

  __device__ float scale(const SmallMatrix& x) const { return x.data ? element<float>(x, batch, head) : 1.f; }

  __device__ KVRow slot_of(const Params& p, int token) {
    const int slot = token % p.capacity;
    if (!p.block_table.data) return {batch, slot};
    const int64_t page = integer(p.block_table, batch, slot / p.page_size);
    bad |= page >= p.pages;
    return {0 <= page && page < p.pages ? int(page) : KVRow::kHidden, slot % p.page_size};
  }

  // Where attention reads the token, if it lies before `stop`.
  __device__ KVRow source_of(const Params& p, int token, int stop) {
    if (token >= stop) return {KVRow::kHidden, 0};
    const bool shown = token >= p.mask_len || element<bool>(p.key_mask, batch, token);
    const KVRow slot = slot_of(p, token);
    const KVRow source = token < length ? slot : KVRow{KVRow::kNew, new_begin + token - length};
    return {shown && slot.page != KVRow::kHidden ? source.page : KVRow::kHidden, source.row};
  }

  template <class X>
  __device__ X* row(const Heads& x, unsigned outer, unsigned token) const {
    return static_cast<X*>(x.data) + head * x.head + outer * x.outer + uint64_t(token) * uint32_t(x.token);
  }
};

// 16 bytes of the cache, from a new token's elements. FP8 rounds to nearest even and saturates.
template <class C, class T>
__device__ uint4 to_cache(const T* from, float scale) {
  const uint4* chunks = reinterpret_cast<const uint4*>(from);
  if constexpr (!kIsFp8<C>) return chunks[0];
  uint32_t words[4] = {};
#pragma unroll
  for (int c = 0; c < 2; c++) {
    T x[8];
    const uint4 chunk = chunks[c];
    memcpy(x, &chunk, sizeof x);
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const uint32_t code = __nv_cvt_float_to_fp8(__fdiv_rn(float(x[i]), scale), __NV_SATFINITE, __NV_E4M3);
      words[2 * c + i / 4] |= code << i % 4 * 8;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

// FP8 is multiplied as float16, the one type that the hardware converts it to. `widen` gives it divided by this.
#if __CUDA_ARCH__ >= 890
constexpr float kNarrowed = 1;
#else
constexpr float kNarrowed = 256;
#endif

// Four FP8 values as two pairs of float16: bytes 0 and 1, then 2 and 3, or if `kCrossed`, 0 and 2, then 1 and 3.
template <bool kCrossed>
__device__ uint2 widen(uint32_t bytes) {
#if __CUDA_ARCH__ >= 890
  return ptx::from_fp8(kCrossed ? ptx::permute(bytes, 0x3120) : bytes);
#else
  // Each byte is sign-extended and shifted into place. NaN then reads as the largest value, the only one whose product
  // with 36,864 overflows, and infinity times 0 is NaN again.
  const auto pair = [&](uint32_t selector) {
    const uint32_t x = ptx::permute(bytes, selector) << 7 & 0xbf80bf80;
    return ptx::fma_pairs(ptx::fma_pairs(x, 0x78807880, 0), 0, x);
  };
  return {pair(kCrossed ? 0xa280 : 0x9180), pair(kCrossed ? 0xb391 : 0xb3a2)};
#endif
}

// Stores one of `parts` shares of the new tokens that the cache keeps. Each warp, from the last, takes a token: half
// its lanes the key, and half the value.
template <class T, class C>
__device__ void append(const Params& p, KVSequence kv, int part, int parts) {
  static_assert(kMaxDim <= 16 * kChunk<C>);
  const int warps = blockDim.x / 32, column = threadIdx.x % 16 * kChunk<C>;
  const bool value = threadIdx.x & 16;
  if (column >= (value ? p.v_dim : p.dim)) return;
  const int stop = kv.end, start = max(kv.length, stop - p.capacity);
#pragma unroll 1
  for (int token = start + (part + 1) * warps - 1 - threadIdx.x / 32; token < stop; token += parts * warps) {
    const KVRow to = kv.slot_of(p, token);
    const T* from = kv.row<const T>(value ? p.v : p.k, kv.batch, kv.new_begin + token - kv.length) + column;
    const uint4 chunk = to_cache<C>(from, kv.scale(value ? p.v_scale : p.k_scale));
    if (to.page == KVRow::kHidden) continue;
    *reinterpret_cast<uint4*>(kv.row<C>(value ? p.v_cache : p.k_cache, to.page, to.row) + column) = chunk;
  }
}

// One block for each tile of new tokens and each key head.
template <class T, class C>
__global__ void append_apart(const __grid_constant__ Params p) {
  ptx::await_earlier_kernels();
  const Piece piece = find_piece(p, int(blockIdx.x) / p.heads);
  if (row_count(p, piece) > 0) append<T, C>(p, KVSequence(p, piece), piece.tile, tile_count(p, piece));
}

}  // namespace granite_swa
