// The decode kernel. A block takes a tile of query rows of one key head, and one split of the keys that they see.
//
// Rows are (token, head of the group) pairs, so one read of K and V serves the group. Each warp has 16 rows. With fewer
// than 64 rows, several warps have the same ones and share out each tile of keys.
#pragma once

#include "warp_softmax.cuh"

namespace granite_swa {

constexpr int kKeys = 64;  // in a tile
constexpr int kMinWarps = kKeys / kStep, kMaxWarps = kMaxRows / 16;

template <class C, int kDim>
union Shared {
  using Keys = Tile<C, kDim, kKeys>;
  static constexpr int kStages = sizeof(Keys) < 16384 ? 4 : 3;  // at most 99 KiB in all, which every GPU has
  struct {
    Keys k[kStages], v[kStages];
    Place places[kStages + 1][kKeys];  // found a tile ahead of the copies, so that those never wait for a block table
  } loop;
  struct {
    float rows[16 * kMaxWarps][kDim + 8];  // 16 from each warp
    float sinks[32 * kMaxWarps];
  } results;
};

// Starts the copy of one key or value. `kLanes` lanes share it, so that they read whole cache lines.
template <class T, class C, int kLanes, class Keys>
__device__ void copy_row(Keys& tile, int key, Place place, const KVSequence& kv, const Heads& cache, const Heads& fresh,
                         int dim, float scale) {
  const C* row = kv.row<const C>(cache, max(place.page, 0), place.row);
  const T* new_row = kv.row<const T>(fresh, kv.batch, place.row);
  if (!kIsFp8<C> && place.page == Place::kNew) row = reinterpret_cast<const C*>(new_row);
#pragma unroll
  for (int i = 0; i < Keys::kChunks / kLanes; i++) {
    const int chunk = i * kLanes + threadIdx.x % kLanes, column = chunk * kChunk<C>;
    const bool wanted = place.page != Place::kHidden && column < dim;
    if (kIsFp8<C> && place.page == Place::kNew && wanted) {
      *tile.at(key, chunk) = to_cache<C>(new_row + column, scale);
    } else {
      ptx::copy_async(tile.at(key, chunk), row + column, wanted);
    }
  }
}

// Blocks go by (tile, sequence, key head) along x, and by split along y.
template <class T, class C, int kDim>
__global__ void __launch_bounds__(32 * kMaxWarps) decode(const __grid_constant__ Params p) {
  constexpr int kStages = Shared<C, kDim>::kStages;
  extern __shared__ __align__(128) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared<C, kDim>*>(memory);
  auto& places = shared.loop.places;
  const int block = blockIdx.x, tile = p.tiles - 1 - block / p.heads / p.batch, split = blockIdx.y;
  KVSequence kv(p, block);
  const float k_scale = kv.scale(p.k_scale), v_scale = kv.scale(p.v_scale);

  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, warp_row = 16 * warp % p.rows;
  const int key_warp = 16 * warp / p.rows, key_warps = 16 * warps / p.rows;
  const int first_row = tile * p.rows, row_count = min(int(p.rows), p.q_len * p.group - first_row);
  const auto token_of = [&](int row) { return (first_row + row) / p.group; };
  const auto head_of = [&](int row) { return kv.head * p.group + (first_row + row) % p.group; };
  const auto begin_of = [&](int row) { return max(kv.end - p.q_len + token_of(row) - p.left, 0); };
  const auto end_of = [&](int row) { return min(kv.end - p.q_len + token_of(row) + p.right + 1, kv.end); };

  const int first = begin_of(0), last = max(end_of(row_count - 1), first);
  const int share = ((last - first + kStep - 1) / kStep + p.splits - 1) / p.splits * kStep;
  const int begin = min(first + split * share, last), end = min(begin + share, last);
  const int steps = (end - begin + kKeys - 1) / kKeys;
  const auto copy = [&](int step) {
    constexpr int kLanes = kDim < 8 * kChunk<C> ? kDim / kChunk<C> : 8;
#pragma unroll 1
    for (int key = threadIdx.x / kLanes; step < steps && key < kKeys; key += blockDim.x / kLanes) {
      const Place place = places[step % (kStages + 1)][key];
      copy_row<T, C, kLanes>(shared.loop.k[step % kStages], key, place, kv, p.k_cache, p.k, p.dim, k_scale);
      copy_row<T, C, kLanes>(shared.loop.v[step % kStages], key, place, kv, p.v_cache, p.v, p.v_dim, v_scale);
    }
    ptx::commit_copies();
  };

#pragma unroll 1
  for (int i = threadIdx.x; i < min(kStages, steps) * kKeys; i += blockDim.x) {
    places[i / kKeys][i % kKeys] = kv.source_of(p, begin + i, end);
  }
  __syncthreads();
#pragma unroll 1
  for (int step = 0; step < kStages - 1; step++) copy(step);

  // Whatever else needs memory waits for it while the first tiles are on their way: the first warps for the sinks,
  // and the last ones for the new tokens.
  WarpSoftmax<T, C, kDim> softmax;
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int row = warp_row + threadIdx.x % 32 / 4 + 8 * r;
    const int64_t at = kv.batch * p.q.outer + token_of(row) * p.q.token + head_of(row) * p.q.head;
    softmax.load_query(r, static_cast<const T*>(p.q.data) + at, row < row_count ? p.dim : 0);
    softmax.rows[r] = {begin_of(row), end_of(row)};
  }
  const float sink = threadIdx.x < row_count ? sink_of(p.sinks, head_of(threadIdx.x)) : 0;
  if (p.append == Append::kAnyTime && split == p.splits - 1) append<T, C>(p, kv, tile, p.tiles);

  const float gain = k_scale * (p.softcap ? p.scale / p.softcap : p.scale * kLog2E), cap = p.softcap * kLog2E;
  for (int step = 0; step < steps; step++) {
    ptx::await_copies<kStages - 2>();
    __syncthreads();  // this step's tile is whole, and every warp has left the one before
    copy(step + kStages - 1);
    const int token = begin + step * kKeys;
    if (threadIdx.x < kKeys && step + kStages < steps) {
      const int ahead = token + kStages * kKeys + threadIdx.x;
      places[(step + kStages) % (kStages + 1)][threadIdx.x] = kv.source_of(p, ahead, end);
    }
    if (warp_row < row_count) {
      for (int key = key_warp * kStep; key < min(kKeys, end - token); key += key_warps * kStep) {
        softmax.add(shared.loop.k[step % kStages], shared.loop.v[step % kStages], places[step % (kStages + 1)], key,
                    token + key, gain, cap);
      }
    }
  }
  const bool bad = __syncthreads_or(kv.bad);  // every copy has been waited for, and every tile used
  softmax.store(shared.results.rows + 16 * warp, v_scale);
  shared.results.sinks[threadIdx.x] = sink;
  if (p.append == Append::kAfterReads) append<T, C>(p, kv, 0, 1);
  __syncthreads();

  const int column = threadIdx.x % 32 * 4;
#pragma unroll 1
  for (int row = warp; row < row_count && column < p.v_dim; row += warps) {
    Partial sum;
#pragma unroll
    for (int other = 0; other < kMinWarps; other++) {
      if (other < key_warps) sum.add(Partial::load(shared.results.rows[other * p.rows + row], column, kDim));
    }
    if (bad) sum.row_sum = CUDART_NAN_F;
    if (p.splits == 1) {
      sum.finish<T>(p, shared.results.sinks[row], kv.batch, token_of(row), head_of(row), column);
    } else {
      const unsigned heads = p.heads * p.group, index = (kv.batch * heads + head_of(row)) * p.q_len + token_of(row);
      sum.store(partial_row(p, split, p.batch * heads * p.q_len, index), column, p.v_dim);
    }
  }
}

}  // namespace granite_swa
