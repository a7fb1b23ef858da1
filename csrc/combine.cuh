// Merges the softmaxes of a row over disjoint keys, between warps and between splits, and adds the sink once.
#pragma once

#include <math_constants.h>

#include "cache.cuh"

namespace granite_swa {

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;
constexpr float kNoMax = -1e38f;  // a row's maximum before it has seen a key; finite, so that differences are not NaN
constexpr int kCombineWarps = 8, kCombineLoads = 8;  // a warp starts this many loads before it waits for one

__device__ inline float sink_of(const Numbers& sinks, int head) {
  if (!sinks.data) return -CUDART_INF_F;
  if (sinks.type == Type::kBf16) return element<__nv_bfloat16>(sinks, 0, head);
  if (sinks.type == Type::kF16) return element<__half>(sinks, 0, head);
  return sinks.type == Type::kF32 ? element<float>(sinks, 0, head) : float(element<double>(sinks, 0, head));
}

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

  // Writes the output and the LSE of one of q's heads.
  template <class T>
  __device__ void finish(const Params& p, float sink, int batch, int token, int head, int column) const {
    const float logit = __fmul_rn(row_max, kLn2);  // not fused below: it must be rounded as `top` is
    const float top = fmaxf(logit, sink), share = ptx::exp2((logit - top) * kLog2E);
    const float all = row_sum * share + ptx::exp2((sink - top) * kLog2E);
    const float factor = all == 0 ? 0 : __fdividef(share, all);
    const int64_t heads = p.heads * p.group, row = (int64_t(batch) * p.q_len + token) * heads + head;
    *reinterpret_cast<uint2*>(static_cast<T*>(p.out) + row * p.v_dim + column) = {
        ptx::pack<T>(acc.x * factor, acc.y * factor), ptx::pack<T>(acc.z * factor, acc.w * factor)};
    if (column == 0) p.lse[(batch * heads + head) * p.q_len + token] = all == 0 ? sink : top + __log2f(all) * kLn2;
  }
};

// For element `index` of the LSE's `count`. `combine` has a block for each, so both fit 32 bits.
__device__ inline float* partial_row(const Params& p, unsigned split, unsigned count, unsigned index) {
  return p.partials + (uint64_t(split) * count + index) * unsigned(p.v_dim + kPartialExtra);
}

// One block for each element of the LSE. Its warps share the splits. Without the launch bounds, ptxas saves registers
// by waiting for each load in turn.
template <class T>
__global__ void __launch_bounds__(32 * kCombineWarps, 1) combine(const __grid_constant__ Params p) {
  static_assert(kMaxDim <= 4 * 32);
  __shared__ alignas(16) float rows[kCombineWarps][kMaxDim + kPartialExtra];
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, column = threadIdx.x % 32 * 4, index = blockIdx.x;
  const int token = index % p.q_len, batch = index / p.q_len / p.group / p.heads;
  const int head = index / p.q_len - batch * p.heads * p.group;
  const float sink = sink_of(p.sinks, head);
  Partial row;
  if (column < p.v_dim) {
    for (int first = warp; first < p.splits; first += kCombineLoads * warps) {
      Partial parts[kCombineLoads];
#pragma unroll
      for (int i = 0; i < kCombineLoads; i++) {
        const int split = first + i * warps;
        if (split < p.splits) parts[i] = Partial::load(partial_row(p, split, gridDim.x, index), column, p.v_dim);
      }
#pragma unroll
      for (const Partial& part : parts) row.add(part);
    }
    row.store(rows[warp], column, kMaxDim);
  }
  __syncthreads();
  if (warp > 0 || column >= p.v_dim) return;
  for (int other = 1; other < warps; other++) row.add(Partial::load(rows[other], column, kMaxDim));
  row.finish<T>(p, sink, batch, token, head, column);
}

}  // namespace granite_swa
