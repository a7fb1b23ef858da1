// The decode kernel. A block takes one piece of one key head, or a list of them.
//
// Rows are (token, head of the group) pairs, so one read of K and V serves the group. Each warp has 16 rows. If a piece
// has few rows, several warps have the same ones and share out each tile of keys.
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
    KVRow sources[kStages + 1][kKeys];  // found a tile ahead of the copies, so that those never wait for a block table
  } loop;
  struct {
    float rows[16 * kMaxWarps][kDim + 8];  // 16 from each warp
    float sinks[32 * kMaxWarps];
  } results;
};

// Starts the copy of one key or value. `kLanes` lanes share it, so that they read whole cache lines.
template <class T, class C, int kLanes, bool kMayBeNew, class Keys>
__device__ void copy_row(Keys& tile, int key, KVRow source, const KVSequence& kv, const Heads& cache,
                         const Heads& fresh, int dim, float scale) {
  const C* row = kv.row<const C>(cache, max(source.page, 0), source.row);
  const T* new_row = kv.row<const T>(fresh, kv.batch, source.row);
  const bool is_new = kMayBeNew && source.page == KVRow::kNew;
  if (!kIsFp8<C> && is_new) row = reinterpret_cast<const C*>(new_row);
#pragma unroll
  for (int i = 0; i < Keys::kChunks / kLanes; i++) {
    const int chunk = i * kLanes + threadIdx.x % kLanes, column = chunk * kChunk<C>;
    const bool wanted = source.page != KVRow::kHidden && column < dim;
    if (kIsFp8<C> && is_new && wanted) {
      *tile.at(key, chunk) = to_cache<C>(new_row + column, scale);
    } else {
      ptx::copy_async(tile.at(key, chunk), row + column, wanted);
    }
  }
}

template <class T, class C, int kDim>
__device__ void attend(const Params& p, const Piece& piece, Shared<C, kDim>& shared) {
  constexpr int kStages = Shared<C, kDim>::kStages;
  auto& sources = shared.loop.sources;
  KVSequence kv(p, piece);
  const float k_scale = kv.scale(p.k_scale), v_scale = kv.scale(p.v_scale);

  // Each of `1 << shift` runs of 16 rows goes to `key_warps` warps.
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, rows = row_count(p, piece);
  const int shift = max(32 - __clz((rows - 1) / 16), int(warps > kMinWarps));
  const int warp_row = 16 * (warp & (1 << shift) - 1), key_warp = warp >> shift, key_warps = warps >> shift;
  const auto position = [&](int row) { return kv.end - piece.q_end + Query::of(p, piece, row).token; };
  const auto begin_of = [&](int row) { return max(position(row) - p.left, 0); };
  const auto end_of = [&](int row) { return min(position(row) + p.right + 1, kv.end); };

  const int first = begin_of(0), last = max(end_of(rows - 1), first);
  int start = piece.start, stop = piece.stop;
  if (!p.pieces) {  // an equal share for each split
    const int share = ((last - first + kStep - 1) / kStep + p.splits - 1) / p.splits * kStep;
    start = blockIdx.y * share, stop = blockIdx.y == p.splits - 1 ? kUnbounded : start + share;
  }
  const int begin = min(first + start, last), end = min(first + stop, last);
  const int steps = (end - begin + kKeys - 1) / kKeys;
  const auto copy = [&](int step) {
    constexpr int kLanes = kDim < 8 * kChunk<C> ? kDim / kChunk<C> : 8;
    const auto copy_key = [&](int key, auto may_be_new) {
      const KVRow source = sources[step % (kStages + 1)][key];
      auto &k = shared.loop.k[step % kStages], &v = shared.loop.v[step % kStages];
      copy_row<T, C, kLanes, decltype(may_be_new)::value>(k, key, source, kv, p.k_cache, p.k, p.dim, k_scale);
      copy_row<T, C, kLanes, decltype(may_be_new)::value>(v, key, source, kv, p.v_cache, p.v, p.v_dim, v_scale);
    };
    if (kIsFp8<C> && warps == kMinWarps && begin + (step + 1) * kKeys <= min(end, kv.length)) {
      // With half the bytes a key, the instructions are what bounds FP8. Most tiles need few of them.
#pragma unroll
      for (int key = 0; key < kKeys; key += 32 * kMinWarps / kLanes) {
        copy_key(key + threadIdx.x / kLanes, std::false_type());
      }
    } else {
#pragma unroll 1
      for (int key = threadIdx.x / kLanes; step < steps && key < kKeys; key += blockDim.x / kLanes) {
        copy_key(key, std::true_type());
      }
    }
    ptx::commit_copies();
  };

#pragma unroll 1
  for (int i = threadIdx.x; i < min(kStages, steps) * kKeys; i += blockDim.x) {
    sources[i / kKeys][i % kKeys] = kv.source_of(p, begin + i, end);
  }
  __syncthreads();
#pragma unroll 1
  for (int step = 0; step < kStages - 1; step++) copy(step);

  // Whatever else needs memory waits for it while the first tiles are on their way: the first warps for the sinks,
  // and the last ones for the new tokens.
  WarpSoftmax<T, C, kDim> softmax;
  constexpr float kWiden = kIsFp8<C> ? kNarrowed : 1;
  const float gain = p.softcap ? p.scale / p.softcap : p.scale * kLog2E, cap = p.softcap * kLog2E;
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int row = warp_row + threadIdx.x % 32 / 4 + 8 * r;
    const Query query = Query::of(p, piece, row);
    const int64_t at = query.batch * p.q.outer + query.token * p.q.token + query.head * p.q.head;
    softmax.rows[r] = {begin_of(row), end_of(row)};
    softmax.load_query(r, static_cast<const T*>(p.q.data) + at, row < rows ? p.dim : 0, gain * k_scale * kWiden);
  }
  const float sink = threadIdx.x < rows ? sink_of(p.sinks, Query::of(p, piece, threadIdx.x).head) : 0;
  if (p.append == Append::kAnyTime && stop == kUnbounded) append<T, C>(p, kv, piece.tile, tile_count(p, piece));

  for (int step = 0; step < steps; step++) {
    ptx::await_copies<kStages - 2>();
    __syncthreads();  // this step's tile is whole, and every warp has left the one before
    copy(step + kStages - 1);
    const int token = begin + step * kKeys;
    if (threadIdx.x < kKeys && step + kStages < steps) {
      const int ahead = token + kStages * kKeys + threadIdx.x;
      sources[(step + kStages) % (kStages + 1)][threadIdx.x] = kv.source_of(p, ahead, end);
    }
    if (warp_row < rows) {
      for (int key = key_warp * kStep; key < min(kKeys, end - token); key += key_warps * kStep) {
        softmax.add(shared.loop.k[step % kStages], shared.loop.v[step % kStages], sources[step % (kStages + 1)], key,
                    token + key, cap);
      }
    }
  }
  const bool bad = __syncthreads_or(kv.bad);  // every copy has been waited for, and every tile used
  softmax.store(shared.results.rows + 16 * warp, v_scale * kWiden);
  shared.results.sinks[threadIdx.x] = sink;
  if (p.append == Append::kAfterReads) append<T, C>(p, kv, 0, 1);
  __syncthreads();

  const int column = threadIdx.x % 32 * 4;
#pragma unroll 1
  for (int row = warp; row < rows && column < p.v_dim; row += warps) {
    Partial sum;
#pragma unroll
    for (int other = 0; other < kMinWarps; other++) {
      if (other < key_warps) sum.add(Partial::load(shared.results.rows[(16 * other << shift) + row], column, kDim));
    }
    if (bad) sum.row_sum = CUDART_NAN_F;
    const Query query = Query::of(p, piece, row);
    if (piece.slot < 0) {
      sum.finish<T>(p, shared.results.sinks[row], query, column);
    } else {
      sum.store(partial_row(p, piece.slot, p.pieces ? row : query.index(p)), column, p.v_dim);
    }
  }
}

// Blocks go by (tile or worker, key head) along x, and by split along y.
template <class T, class C, int kDim>
__global__ void __launch_bounds__(32 * kMaxWarps) decode(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) unsigned char memory[];
  ptx::await_earlier_kernels();
  const int index = int(blockIdx.x) / p.heads;
  for (Piece piece = p.pieces ? p.pieces[index] : find_piece(p, index);; piece = p.pieces[piece.following]) {
    if (row_count(p, piece) > 0) attend<T>(p, piece, *reinterpret_cast<Shared<C, kDim>*>(memory));
    if (piece.following < 0) return;
    __syncthreads();  // the results have been read
  }
}

}  // namespace granite_swa
