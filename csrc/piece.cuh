// What a block is to do: one tile of a sequence's query rows, and a range of the keys that they see. This mirrors
// backends/common/pieces.py, which gives the meanings.
#pragma once

#include "params.h"

namespace granite_swa {

constexpr int kUnbounded = 1 << 30, kBad = -1, kSection = 256;

struct alignas(16) Piece {
  int batch, q_begin, q_end, end;
  int tile, start, stop, slot, following, parts;
};
static_assert(sizeof(Piece) == 4 * 12, "PITCH in pieces.py");

template <class X>
__device__ X element(const SmallMatrix& x, int row, int column) {
  return static_cast<const X*>(x.data)[row * x.row + column * x.column];
}

__device__ inline int64_t integer(const SmallMatrix& x, int row, int column) {
  return x.type == Type::kI32 ? element<int32_t>(x, row, column) : element<int64_t>(x, row, column);
}

__device__ inline int new_tokens(const Params& p, int queries) {
  return p.cu_q.data ? min(p.new_len, queries) : p.new_len;
}

__device__ inline int boundary(const Params& p, int index) {
  const int64_t entry = index <= p.batch ? integer(p.cu_q, 0, index) : -1;
  return 0 <= entry && entry <= p.q_len ? int(entry) : index >= p.batch ? int(p.q_len) : 0;
}

// The sequence that has this row of q.
__device__ inline int owner(const Params& p, int row) {
  const int lane = threadIdx.x % 32, last = (p.batch + 1) / kSection;
  int section = last, beyond = p.batch + 1;
  for (int i = lane; i < last; i += 32) {
    if (p.maxima[i] > row) section = min(section, i);
  }
  const int first = __reduce_min_sync(~0u, section) * kSection;
#pragma unroll 4
  for (int i = first + lane; i < min(first + kSection, p.batch + 1); i += 32) {
    if (boundary(p, i) > row) beyond = min(beyond, i);
  }
  return __reduce_min_sync(~0u, beyond) - 1;
}

// The first row of sequence `batch`.
__device__ inline int first_row(const Params& p, int batch) {
  const int lane = threadIdx.x % 32, section = batch / kSection;
  int largest = 0;
  for (int i = lane; i < section; i += 32) largest = max(largest, p.maxima[i]);
#pragma unroll 4
  for (int i = section * kSection + lane; i <= batch; i += 32) largest = max(largest, boundary(p, i));
  return __reduce_max_sync(~0u, largest);
}

// The request and the tile that have `index`. Each warp finds them for itself, and so needs no barrier.
__device__ inline Piece find_piece(const Params& p, int index) {
  Piece piece = {0, 0, p.q_len};
  const int n = index - p.batch - 1;
  int batch = n == 0 ? -1 : index;
  if (!p.cu_q.data) {
    batch = (p.tiles - 1 - index) / p.tiles_each, piece.tile = (p.tiles - 1 - index) % p.tiles_each;
  } else if (n > 0) {
    batch = owner(p, (n * p.rows - 1) / p.group);
  }
  const bool real = 0 <= batch && batch < p.batch;
  const int64_t length = real && p.lengths.data ? integer(p.lengths, 0, batch) : p.length;
  bool bad = false;
  if (p.cu_q.data) {
    const int64_t first = batch >= 0 ? integer(p.cu_q, 0, batch) : 0;
    const int64_t last = batch < p.batch ? integer(p.cu_q, 0, batch + 1) : int(p.q_len);
    const int next = boundary(p, batch + 1);
    piece.q_begin = first_row(p, batch), piece.q_end = max(piece.q_begin, next);
    piece.tile = n > 0 ? n - piece.q_begin * p.group / p.rows : 0;
    const int queries = piece.q_end - piece.q_begin;
    const bool lost = length > p.capacity && p.left + queries - new_tokens(p, queries) > p.capacity;
    bad = (real && lost) || first != piece.q_begin || last != piece.q_end;
  }
  const int fresh = new_tokens(p, piece.q_end - piece.q_begin);
  bad |= real && (length < 0 || length > p.limit - fresh);
  piece.batch = real ? batch : 0, piece.end = bad ? kBad : real ? int(length) + fresh : 0;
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
