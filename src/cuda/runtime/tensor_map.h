// Describing a problem's tensors to TMA.
#pragma once

#include <cuda.h>

#include <array>

#include "core/problem.h"

namespace rapt::gpu {

// A 16-bit tensor: its channels, then three or four more axes. A box is one panel wide.
struct Mapping {
  struct Axis {
    core::int64_t size;
    core::int64_t stride_bytes;
    int box;
  };

  char* data;
  int channels;
  std::array<Axis, 4> axes;
  size_t rank;

  bool is_possible() const;
  void encode(CUtensorMap& map) const;
};

// These two are clipped, as common/tile.h describes. `rows` is Q, its tail or the output.
Mapping map_packed(const core::Problem& problem, const core::RowsView& rows, int channels, int heads, int tokens);
Mapping map_ragged(const core::RowsView& rows, int channels, int kv_heads, core::int64_t keys, int box);

// (channel, slot, head, page), with a box of `run` keys.
Mapping map_pages(const core::RowsView& rows, int channels, int page_size, int kv_heads, core::int64_t pages, int run);

bool can_map_packed(const core::Problem& problem, const core::RowsView& rows);

}  // namespace rapt::gpu
