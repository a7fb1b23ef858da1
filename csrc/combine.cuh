// Merges the softmaxes of a row over disjoint keys, between warps and between splits, and adds the sink once.
#pragma once

#include <math_constants.h>

#include "cache.cuh"

namespace granite_swa {

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;
constexpr float kNoMax = -1e38f;  // a row's maximum before it has seen a key; finite, so that differences are not NaN
constexpr int kCombineWarps = 8, kCombineLoads = 9;  // a warp starts this many loads before it waits for one

__device__ inline float sink_of(const SmallMatrix& sinks, int head) {
  if (!sinks.data) return -CUDART_INF_F;
  if (sinks.type == Type::kBf16) return element<__nv_bfloat16>(sinks, 0, head);
  if (sinks.type == Type::kF16) return element<__half>(sinks, 0, head);
  return sinks.type == Type::kF32 ? element<float>(sinks, 0, head) : float(element<double>(sinks, 0, head));
}

// A row of q and of the results.
struct Query {
  int batch, token, head;

  // Row `row` of a piece's tile, for this block's key head.
  __device__ static Query of(const Params& p, const Piece& piece, int row) {
    row += piece.tile * p.rows;
    const int head = int(blockIdx.x) % p.heads * p.group + row % p.group;
    return {p.cu_q.data ? 0 : piece.batch, piece.q_begin + row / p.group, head};
  }

  // Into the LSE.
  __device__ int64_t index(const Params& p) const {
    return (int64_t(batch) * (p.heads * p.group) + head) * p.q_len + token;
  }
};

// Four columns of a row. Its keys weigh `row_sum * 2^row_max`, and `acc` is their weighted sum on that scale.
// In memory, a row is the `width` columns of `acc`, then `row_max` and `row_sum`.
struct Partial {
  float4 acc = {0, 0, 0, 0};
  float row_max = kNoMax, row_sum = 0;

  __device__ static Partial load(const float* row, int column, int width) {
    const float2 weight = *reinterpret_cast<const float2*>(row + width);
    return {*reinterpret_cast<const float4*>(row + column), weight.x, weight.y};
  }

  __device__ void add(const Partial& part) {
    const float top = fmaxf(row_max, part.row_max);
    const float own = ptx::exp2(row_max - top), other = ptx::exp2(part.row_max - top);
    const float4 x = part.acc;
    acc = {acc.x * own + x.x * other, acc.y * own + x.y * other, acc.z * own + x.z * other, acc.w * own + x.w * other};
    row_max = top, row_sum = row_sum * own + part.row_sum * other;
  }

  __device__ void store(float* row, int column, int width) const {
    *reinterpret_cast<float4*>(row + column) = acc;
    if (column == 0) *reinterpret_cast<float2*>(row + width) = {row_max, row_sum};
  }

  // Writes the output and the LSE.
  template <class T>
  __device__ void finish(const Params& p, float sink, Query at, int column) const {
    const float logit = __fmul_rn(row_max, kLn2);  // not fused below: it must be rounded as `top` is
    const float top = fmaxf(logit, sink), share = ptx::exp2((logit - top) * kLog2E);
    const float all = row_sum * share + ptx::exp2((sink - top) * kLog2E);
    const float factor = all == 0 ? 0 : __fdividef(share, all);
    T* row = static_cast<T*>(p.out.data) + at.batch * p.out.outer + at.token * p.out.token + at.head * p.out.head;
    *reinterpret_cast<uint2*>(row + column) = {ptx::pack<T>(acc.x * factor, acc.y * factor),
                                               ptx::pack<T>(acc.z * factor, acc.w * factor)};
    if (column == 0) p.lse[at.index(p)] = all == 0 ? sink : top + __log2f(all) * kLn2;
  }
};

// Part `slot` of a query. With a list of pieces, `row` is its row in the tile, and else its element of the LSE.
__device__ inline float* partial_row(const Params& p, unsigned slot, unsigned row) {
  const unsigned head = int(blockIdx.x) % p.heads;
  const uint64_t at = p.pieces ? uint64_t(slot * p.heads + head) * p.rows : uint64_t(slot) * p.queries;
  return p.partials + (at + row) * unsigned(p.v_dim + kPartialExtra);
}

// Finishes a query from `count` parts, which the block's warps share unless this one is `alone`.
template <class T>
__device__ void merge(const Params& p, Query query, int slot, int count, int row, bool alone) {
  static_assert(kMaxDim <= 4 * 32);
  __shared__ alignas(16) float sums[kCombineWarps][kMaxDim + kPartialExtra];
  const int warp = alone ? 0 : threadIdx.x / 32, warps = alone ? 1 : blockDim.x / 32, column = threadIdx.x % 32 * 4;
  const float sink = sink_of(p.sinks, query.head);
  Partial sum;
  if (column < p.v_dim) {
    for (int first = warp; first < count; first += kCombineLoads * warps) {
      Partial parts[kCombineLoads];
#pragma unroll
      for (int i = 0; i < kCombineLoads; i++) {
        const int part = first + i * warps;
        if (part < count) parts[i] = Partial::load(partial_row(p, slot + part, row), column, p.v_dim);
      }
#pragma unroll
      for (const Partial& part : parts) sum.add(part);
    }
    if (!alone) sum.store(sums[warp], column, kMaxDim);
  }
  if (!alone) __syncthreads();
  if (warp > 0 || column >= p.v_dim) return;
  for (int other = 1; other < warps; other++) sum.add(Partial::load(sums[other], column, kMaxDim));
  sum.finish<T>(p, sink, query, column);
}

// A block for each element of the LSE or, with a list, for some rows of the tile that a worker's first piece ends.
// Without the launch bounds, ptxas saves registers by waiting for each load in turn.
template <class T>
__global__ void __launch_bounds__(32 * kCombineWarps, 1) combine(const __grid_constant__ Params p) {
  ptx::await_earlier_kernels();
  const int block = blockIdx.x;
  if (!p.pieces) {
    const int batch = block / p.q_len / p.group / p.heads;
    const Query query = {batch, block % p.q_len, block / p.q_len - batch * p.heads * p.group};
    return merge<T>(p, query, 0, p.splits, block, false);
  }
  const Piece piece = p.pieces[block / p.heads];
  const bool alone = piece.parts <= kCombineLoads;  // then each warp takes a row of its own
  const int rows = piece.parts > 0 ? row_count(p, piece) : 0, step = alone ? gridDim.y * blockDim.x / 32 : gridDim.y;
  for (int row = blockIdx.y + (alone ? threadIdx.x / 32 * gridDim.y : 0); row < rows; row += step) {
    merge<T>(p, Query::of(p, piece, row), piece.slot - piece.parts + 1, piece.parts, row, alone);
    if (!alone) __syncthreads();
  }
}

}  // namespace granite_swa
