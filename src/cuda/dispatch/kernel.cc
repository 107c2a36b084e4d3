#include "cuda/dispatch/kernel.h"

#include <cmath>

namespace rapt::gpu {

void Program::cut_into_chunks(int least_keys, int blocks_per_sm) {
  constexpr int kFloatsPerSm = 35 << 12;  // 76 MB on an H100
  tiling = tiling.in_chunks(least_keys, std::clamp(kFloatsPerSm / blocks_per_sm / slot_floats, 2, 16));
}

void Launch::limit_scratch(size_t bytes) {
  const size_t wanted = scratch_bytes();
  if (bytes >= wanted) return;
  for (Program& program : programs())
    program.tiling.splitting_parts = static_cast<int>(program.tiling.splitting_parts * bytes / wanted);
}

bool Launch::stores_new_rows(const Call& call) const {
  return kernel->stores_new_rows != nullptr && kernel->stores_new_rows(tiling(), call.chores.new_rows);
}

const Instance& Launch::instance_for(const core::Problem& problem) const {
  return kernel->instance_for != nullptr ? kernel->instance_for(*instance, problem) : *instance;
}

std::string Launch::describe(const core::Problem& problem) const {
  std::string tiles;
  for (const Program& program : programs()) {
    tiles += core::text(tiles.empty() ? "" : " and ", program.tiling.tile_tokens, " tokens by ",
                        program.tiling.tile_heads, " heads");
  }
  return core::text(kernel->name, ": ", instance_for(problem).name, " on ", shape.blocks, " blocks, tiles of up to ",
                    tiles, ", ", scratch_bytes(), " bytes of scratch");
}

int key_bytes(const core::Dims& dims) {
  return dims.kv_heads * (dims.head_dim + dims.v_dim) * core::size_of(dims.kv_dtype);
}

double keys_per_block(const core::Tiling& tiling, const Call& call) {
  const int64_t tokens = std::max<int64_t>(call.typical_tokens(), 1);
  const auto tiles = static_cast<double>(core::ceil_div<int64_t>(tokens, tiling.tile_tokens));
  return std::ceil(call.most_keys() / tiling.kv_block_keys * tiles * tiling.rounds / tiling.parts) *
         tiling.kv_block_keys;
}

}  // namespace rapt::gpu
