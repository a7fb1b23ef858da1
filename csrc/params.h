// What a decode call is given. It knows nothing of torch or Python. `CacheProblem` in problem.py gives the meanings.
#pragma once

#include <cstdint>

#include "divisor.h"

namespace granite_swa {

constexpr int kMaxDim = 128;   // of q, k and v
constexpr int kMaxRows = 128;  // (token, head of the group) pairs in a block
constexpr int kPartialExtra = 4, kAppendTokens = 16;  // as in pieces.py and decoding.py

enum class Type : int { kBf16, kF16, kF32, kF64, kI32, kI64, kBool };
enum class Append : int { kAnyTime, kAfterReads, kApart };

// [batch or page, token, head, dim], whose rows are contiguous and 16-byte aligned. Strides count elements, and
// `token` fits 32 bits.
struct Heads {
  void* data;
  int64_t outer, token, head;
};

// A small matrix with any strides. `data` is null if the call has none.
struct SmallMatrix {
  const void* data;
  int64_t row, column;
  Type type;
};

struct Piece;

// Packed tensors have an `outer` stride of 0. `Division` in decoding.py gives the meanings from `pieces` on.
struct Params {
  Type type;  // of q, k, v and out
  bool fp8;   // whether the caches are FP8, and not of `type`
  Heads q, k_cache, v_cache, out, k, v;
  float* lse;  // contiguous [batch, heads * group, q_len], without the batch if packed
  SmallMatrix lengths, cu_q, sinks, block_table, key_mask, k_scale, v_scale;
  int length;  // of every sequence, if there are no `lengths`
  Divisor batch, q_len, heads, group, page_size, capacity;
  int new_len, dim, v_dim, pages, limit, mask_len, left, right;
  float scale, softcap;  // a softcap of 0 is none
  const Piece* pieces;
  float* partials;
  const int* maxima;
  Divisor rows;  // of a tile: 16, 32, 64 or 128
  int tiles;
  Divisor splits;
  Append append;
  int append_tiles;
  bool dependent;          // whether a kernel may start while the one before it still runs
  Divisor tiles_each = 1;  // of a dense call's sequences; `launch_decode` works out this and the next
  int queries = 0;         // the LSE's elements, if there are splits
};

// Each returns null, or the CUDA runtime's message.
const char* launch_decode(const Params& params, int device, void* stream);
const char* check_device();

}  // namespace granite_swa
