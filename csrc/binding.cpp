// The Python module. Addresses, strides and the stream come as integers, so it loads beside any build of torch.
#include <pybind11/pybind11.h>

#include <stdexcept>
#include <string>
#include <tuple>

#include "params.h"

namespace granite_swa {
namespace {

using Four = std::tuple<uintptr_t, int64_t, int64_t, int64_t>;  // the fields of `Heads` or of `SmallMatrix`

Heads heads_of(const Four& x) {
  const auto [data, outer, token, head] = x;
  return {reinterpret_cast<void*>(data), outer, token, head};
}

SmallMatrix matrix_of(const Four& x) {
  const auto [data, row, column, type] = x;
  return {reinterpret_cast<void*>(data), row, column, Type(type)};
}

// Takes the fields of `Params` in their order.
void decode(int type, bool fp8, Four q, Four k_cache, Four v_cache, Four out, Four k, Four v, uintptr_t lse,
            Four lengths, Four cu_q, Four sinks, Four block_table, Four key_mask, Four k_scale, Four v_scale,
            int length, int batch, int q_len, int heads, int group, int page_size, int capacity, int new_len, int dim,
            int v_dim, int pages, int limit, int mask_len, int left, int right, float scale, float softcap,
            uintptr_t pieces, uintptr_t partials, uintptr_t maxima, int rows, int tiles, int splits, int append,
            int append_tiles, bool dependent, int device, uintptr_t stream) {
  const Params params = {
      Type(type), fp8,
      heads_of(q), heads_of(k_cache), heads_of(v_cache), heads_of(out), heads_of(k), heads_of(v),
      reinterpret_cast<float*>(lse),
      matrix_of(lengths), matrix_of(cu_q), matrix_of(sinks), matrix_of(block_table), matrix_of(key_mask),
      matrix_of(k_scale), matrix_of(v_scale),
      length, batch, q_len, heads, group, page_size, capacity,
      new_len, dim, v_dim, pages, limit, mask_len, left, right,
      scale, softcap, reinterpret_cast<const Piece*>(pieces), reinterpret_cast<float*>(partials),
      reinterpret_cast<const int*>(maxima), rows, tiles, splits, Append(append), append_tiles, dependent};
  if (const char* error = launch_decode(params, device, reinterpret_cast<void*>(stream))) {
    throw std::runtime_error(std::string("granite_swa's CUDA decode kernel failed: ") + error);
  }
}

}  // namespace
}  // namespace granite_swa

PYBIND11_MODULE(_C, module) {
  module.def("decode", granite_swa::decode);
  module.def("check_device", granite_swa::check_device);
  module.attr("MAX_DIM") = granite_swa::kMaxDim;
  module.attr("MAX_ROWS") = granite_swa::kMaxRows;
}
