// Which kernels can serve a shape, how each would be launched, and which one a run takes.
#pragma once

#include <string>
#include <vector>

#include "core/check_batch.h"
#include "cuda/device.h"
#include "cuda/kernel_table.h"

namespace rapt::gpu {

enum class Variant : core::uint8_t {
  kDecode,      // 4 math warps and half an SM's memory, so that consecutive launches overlap
  kDecodeWide,  // 384 threads and a whole SM, like a prefill block: twice the math warps and rows
  kPrefill,
  kLatent,
  kLatent32,  // tiles of fewer heads: for more tokens each, or to spread a small batch over more SMs
  kLatent16,
  kGeneral,
};

struct Launch {
  Variant variant;
  const KernelEntry* kernel;
  LaunchShape shape;
  core::Tiling tiling;
  DecodeGeometry decode;
  Partials partials;  // without its memory
  bool may_start_early;

  size_t scratch_bytes() const { return sizeof(float) * tiling.partial_slots() * partials.slot_floats; }
  void limit_scratch(size_t bytes);
  std::string describe() const;
};

// At most kMaxSchedules.
std::vector<Launch> possible_launches(const DeviceState& device, const core::Dims& dims, int max_sms);

// An index into `launches`.
size_t choose_launch(const DeviceState& device, const std::vector<Launch>& launches, const core::CheckedBatch& batch,
                     const core::Problem& problem);

bool inputs_are_aligned(const core::Problem& problem);

}  // namespace rapt::gpu
