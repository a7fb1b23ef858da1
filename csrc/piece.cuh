// What a block is to do: one tile of a sequence's query rows, and a range of the keys that they see. This mirrors
// backends/common/pieces.py, which gives the meanings.
#pragma once

#include "params.h"

namespace granite_swa {

constexpr int kUnbounded = 1 << 30, kBad = -1;

struct alignas(16) Piece {
  int batch, q_begin, q_end, end;
  int tile, start, stop, slot, following, parts;
};
static_assert(sizeof(Piece) == 4 * 12, "PITCH in pieces.py");

template <class X>
__device__ X element(const Numbers& x, int row, int column) {
  return static_cast<const X*>(x.data)[row * x.row + column * x.column];
}

__device__ inline int64_t integer(const Numbers& x, int row, int column) {
  return x.type == Type::kI32 ? element<int32_t>(x, row, column) : element<int64_t>(x, row, column);
}

__device__ inline int new_tokens(const Params& p, int queries) {
  return p.cu_q.data ? min(p.new_len, queries) : p.new_len;
}

__device__ inline int boundary(const Params& p, int index) {
  const int64_t entry = index <= p.batch ? integer(p.cu_q, 0, index) : -1;
  return 0 <= entry && entry <= p.q_len ? int(entry) : index >= p.batch ? int(p.q_len) : 0;
}

// The request and the tile that have `index`. Each warp finds them for itself, and so needs no barrier.
__device__ inline Piece find_piece(const Params& p, int index) {
  Piece piece = {0, 0, p.q_len};
  const int lane = threadIdx.x % 32, n = index - p.batch - 1;
  int batch = n == 0 ? -1 : index;
  if (!p.cu_q.data) {
    batch = (p.tiles - 1 - index) / p.tiles_each, piece.tile = (p.tiles - 1 - index) % p.tiles_each;
  } else if (n > 0) {
    int beyond = p.batch + 1;
#pragma unroll 4
    for (int i = lane; i <= p.batch; i += 32) {
      if (boundary(p, i) > (n * p.rows - 1) / p.group) beyond = min(beyond, i);
    }
    batch = __reduce_min_sync(~0u, beyond) - 1;
  }
  const bool real = 0 <= batch && batch < p.batch;
  const int64_t length = real && p.lengths.data ? integer(p.lengths, 0, batch) : p.length;
  bool bad = false;
  if (p.cu_q.data) {
    const int64_t first = real ? integer(p.cu_q, 0, batch) : 0, last = real ? integer(p.cu_q, 0, batch + 1) : 0;
    int2 largest = {0, 0};  // of the entries up to this sequence's first, and up to its second
#pragma unroll 4
    for (int i = lane; i <= batch + 1; i += 32) {
      const int entry = boundary(p, i);
      largest = {max(largest.x, i <= batch ? entry : 0), max(largest.y, entry)};
    }
    piece.q_begin = __reduce_max_sync(~0u, largest.x), piece.q_end = __reduce_max_sync(~0u, largest.y);
    piece.tile = n > 0 ? n - piece.q_begin * p.group / p.rows : 0;
    const int queries = piece.q_end - piece.q_begin;
    const bool lost = length > p.capacity && p.left + queries - new_tokens(p, queries) > p.capacity;
    bad = lost || first != piece.q_begin || last != piece.q_end;
  }
  const int fresh = new_tokens(p, piece.q_end - piece.q_begin);
  bad |= length < 0 || length > p.limit - fresh;
  piece.batch = real ? batch : 0, piece.end = !real ? 0 : bad ? kBad : int(length) + fresh;
  piece.slot = p.splits == 1 ? -1 : int(blockIdx.y), piece.following = -1;
  return piece;
}

// Of its sequence.
__device__ inline int tile_count(const Params& p, const Piece& piece) {
  return ((piece.q_end - piece.q_begin) * p.group + p.rows - 1) / p.rows;
}

// The rows of its tile that are queries. It may be negative.
__device__ inline int row_count(const Params& p, const Piece& piece) {
  return min(int(p.rows), (piece.q_end - piece.q_begin) * p.group - piece.tile * p.rows);
}

}  // namespace granite_swa
