// One warp's online softmax: 16 rows against 16 keys at a time, on the tensor cores.
//
// In a fragment, a lane has the rows `lane / 4` and `lane / 4 + 8`, and the columns `2 * (lane % 4)` and the next.
#pragma once

#include "combine.cuh"

namespace granite_swa {

constexpr int kStep = 16;  // keys

// Keys or values in shared memory. The 16-byte chunks of a row are permuted so that 8 rows never share a bank.
template <class C, int kDim, int kKeys>
struct Tile {
  static constexpr int kChunks = kDim / kChunk<C>;
  uint4 chunks[kKeys * kChunks];

  __device__ uint4* at(int key, int chunk) {
    return chunks + key * kChunks + (chunk ^ (kChunks < 8 ? key / 2 % 4 : key % 8));
  }
};

// One of a lane's two rows.
struct Row {
  int begin, end;  // the tokens that it sees
  float gain;
  float row_max = kNoMax, row_sum = 0;  // the sum is of this lane's columns alone
};

template <class T, class C, int kDim>
struct WarpSoftmax {
  using Operand = std::conditional_t<kIsFp8<C>, __half, T>;
  static constexpr int kPairs = kDim / kChunk<C> / 2;  // of chunks: what one `load_matrices` covers
  uint32_t q[kDim / 16][4];
  float acc[kDim / 8][4] = {};
  Row rows[2];

  // A logit in base 2 is `gain * q . k`, or if there is a cap, `cap * tanh` of that.
  // `widen` gives a lane four dims in a run. A dot product allows any order that q shares.
  __device__ void load_query(int index, const T* row, int dim, float gain) {
    const int quad = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < kDim / 16; i++) {
      if constexpr (kIsFp8<C>) {
        const uint2 x = 16 * i < dim ? *reinterpret_cast<const uint2*>(row + 16 * i + 4 * quad) : uint2{};
        q[i][index] = x.x, q[i][index + 2] = x.y;
      } else {
        const uint32_t* pairs = reinterpret_cast<const uint32_t*>(row) + 8 * i + quad;
        q[i][index] = 16 * i < dim ? pairs[0] : 0, q[i][index + 2] = 16 * i + 8 < dim ? pairs[4] : 0;
      }
    }
    rows[index].gain = gain;
    if constexpr (!std::is_same_v<T, Operand>) rows[index].gain *= to_float16(index);
  }

  // Scales a row of bfloat16 by a power of two, so that its largest element is near the top of float16, and converts
  // it. That is exact down to 2^-31 of the largest. Returns the inverse of the scale.
  __device__ float to_float16(int index) {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kDim / 8; i++) {
      const uint32_t pair = q[i / 2][index + i % 2 * 2];
      bits = max(bits, max(pair << 16 & 0x7f800000, pair & 0x7f800000));
    }
    bits = max(bits, __shfl_xor_sync(~0u, bits, 1));
    bits = max(max(bits, __shfl_xor_sync(~0u, bits, 2)), 15u << 23) - (14u << 23);
    const float scale = __uint_as_float((254u << 23) - bits);
#pragma unroll
    for (int i = 0; i < kDim / 8; i++) {
      uint32_t& pair = q[i / 2][index + i % 2 * 2];
      pair = ptx::pack<__half>(__uint_as_float(pair << 16) * scale, __uint_as_float(pair & 0xffff0000) * scale);
    }
    return __uint_as_float(bits);
  }

  // Adds the keys from `key` of the tile, whose token is `token`.
  template <class Keys>
  __device__ void add(Keys& k, Keys& v, const KVRow* sources, int key, int token, float cap) {
    const int lane = threadIdx.x % 32, own_key = key + lane % 8 + lane / 16 * 8, own_chunk = lane / 8 % 2;
    float x[2][4] = {}, more[2][4] = {};  // two sums, to halve the chain of dependent products
#pragma unroll
    for (int i = 0; i < kPairs; i++) {
      uint32_t m[4];
      ptx::load_matrices<false>(m, k.at(own_key, 2 * i + own_chunk));
#pragma unroll
      for (int n = 0; n < 2; n++) {
        if constexpr (kIsFp8<C>) {
          ptx::multiply<Operand>(x[n], q[2 * i], widen<false>(m[2 * n]));
          ptx::multiply<Operand>(more[n], q[2 * i + 1], widen<false>(m[2 * n + 1]));
        } else {
          ptx::multiply<Operand>(i % 2 ? more[n] : x[n], q[i], {m[2 * n], m[2 * n + 1]});
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 8; i++) x[i / 4][i % 4] = (x[i / 4][i % 4] + more[i / 4][i % 4]) * rows[i / 2 % 2].gain;
    if (cap != 0) {
#pragma unroll
      for (int i = 0; i < 8; i++) x[i / 4][i % 4] = cap * tanhf(x[i / 4][i % 4]);
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int column = i / 4 * 8 + lane % 4 * 2 + i % 2;
      const Row& row = rows[i / 2 % 2];
      const bool hidden = sources[key + column].page == KVRow::kHidden;
      // With `||`, each of the eight tests would be a branch.
      if (hidden | (token + column < row.begin) | (token + column >= row.end)) x[i / 4][i % 4] = -CUDART_INF_F;
    }

    uint32_t weights[4];
    weigh(x, weights);
#pragma unroll
    for (int i = 0; i < kPairs; i++) {
      uint32_t m[4];
      ptx::load_matrices<true>(m, v.at(own_key, 2 * i + own_chunk));
#pragma unroll
      for (int n = 0; n < 2; n++) {
        if constexpr (kIsFp8<C>) {  // a chunk's even dims go to one accumulator, and its odd dims to the next
          const uint2 early = widen<true>(m[n]), late = widen<true>(m[n + 2]);
          ptx::multiply<Operand>(acc[4 * i + 2 * n], weights, {early.x, late.x});
          ptx::multiply<Operand>(acc[4 * i + 2 * n + 1], weights, {early.y, late.y});
        } else {
          ptx::multiply<Operand>(acc[2 * i + n], weights, {m[n], m[n + 2]});
        }
      }
    }
  }

  // Turns logits into weights, and moves what has been summed to their scale.
  __device__ void weigh(const float (&x)[2][4], uint32_t (&weights)[4]) {
    float decay[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
      float new_max = fmaxf(fmaxf(x[0][2 * r], x[0][2 * r + 1]), fmaxf(x[1][2 * r], x[1][2 * r + 1]));
      new_max = fmaxf(new_max, __shfl_xor_sync(~0u, new_max, 1));
      new_max = fmaxf(fmaxf(new_max, __shfl_xor_sync(~0u, new_max, 2)), rows[r].row_max);
      decay[r] = ptx::exp2(rows[r].row_max - new_max);
      rows[r].row_max = new_max, rows[r].row_sum *= decay[r];
#pragma unroll
      for (int n = 0; n < 2; n++) {
        const float first = ptx::exp2(x[n][2 * r] - new_max), second = ptx::exp2(x[n][2 * r + 1] - new_max);
        rows[r].row_sum += first + second;
        weights[2 * n + r] = ptx::pack<Operand>(first, second);
      }
    }
    if (__any_sync(~0u, decay[0] != 1 || decay[1] != 1)) {
#pragma unroll
      for (int i = 0; i < kDim / 2; i++) acc[i / 4][i % 4] *= decay[i / 2 % 2];
    }
  }

  // Writes the 16 rows as `Partial` reads them.
  template <int kPitch>
  __device__ void store(float (*to)[kPitch], float factor) const {
    const int lane = threadIdx.x % 32, quad = lane % 4;
#pragma unroll
    for (int r = 0; r < 2; r++) {
      float* row = to[lane / 4 + 8 * r];
#pragma unroll
      for (int i = 0; i < kDim / 8; i += 2) {
        const float a = acc[i][2 * r] * factor, b = acc[i][2 * r + 1] * factor;
        const float c = acc[i + 1][2 * r] * factor, d = acc[i + 1][2 * r + 1] * factor;
        if constexpr (kIsFp8<C>) {
          *reinterpret_cast<float4*>(row + 8 * i + 4 * quad) = {a, c, b, d};
        } else {
          *reinterpret_cast<float2*>(row + 8 * i + 2 * quad) = {a, b};
          *reinterpret_cast<float2*>(row + 8 * i + 2 * quad + 8) = {c, d};
        }
      }
      float row_sum = rows[r].row_sum;
      row_sum += __shfl_xor_sync(~0u, row_sum, 1);
      row_sum += __shfl_xor_sync(~0u, row_sum, 2);
      if (quad == 0) *reinterpret_cast<float2*>(row + kDim) = {rows[r].row_max, row_sum};
    }
  }
};

}  // namespace granite_swa
