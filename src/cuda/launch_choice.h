// Which kernels can serve a shape, how each would be launched, and which one a run takes.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/check_batch.h"
#include "core/policy.h"
#include "cuda/device.h"
#include "cuda/kernel_table.h"

namespace rapt::gpu {

enum class Variant : core::uint8_t {
  kDecode,      // 4 math warps and half an SM's memory, so that consecutive launches overlap
  kDecodeWide,  // 384 threads and a whole SM, like a prefill block: twice the math warps and rows
  kPrefill,
  kMixed,  // prefill blocks beside wide decode blocks
  kLatent,
  kLatent32,  // tiles of fewer heads: for more tokens each, or to spread a small batch over more SMs
  kLatent16,
  kGeneral,
};

// What runs on a launch's blocks, or in a mixed launch on some of them. Each has a schedule of its own.
struct Program {
  Role role;
  core::Tiling tiling;
  Partials partials;  // without its memory

  size_t scratch_bytes() const { return sizeof(float) * tiling.partial_slots() * partials.slot_floats; }
};

struct Launch {
  Variant variant;
  const KernelEntry* kernel;
  LaunchShape shape;
  std::array<Program, 2> all_programs;
  DecodeGeometry decode;
  bool may_start_early;

  std::span<const Program> programs() const {
    return std::span(all_programs).first(variant == Variant::kMixed ? 2 : 1);
  }
  size_t scratch_bytes() const { return all_programs[0].scratch_bytes() + all_programs[1].scratch_bytes(); }
  bool is_batch_invariant() const { return all_programs[0].tiling.most_chunks > 0; }
  void limit_scratch(size_t bytes);
  std::string describe() const;
};

// They have at most kMaxSchedules programs.
std::vector<Launch> possible_launches(const DeviceState& device, const core::Dims& dims, core::Policy policy);

core::Mix mix_of(const Launch& launch, const DeviceState& device, const core::Dims& dims);

struct Call {
  const core::CheckedBatch& batch;
  const core::Problem& problem;
  bool has_plan;
  bool is_captured;  // and so may have to serve other lengths
};

// An index into `launches`.
size_t choose_launch(const DeviceState& device, const std::vector<Launch>& launches, const Call& call);

bool mixed_can_serve(const std::vector<Launch>& launches, const core::KeyForm& form, const core::Problem& problem);

// Known only of uniform queries.
std::optional<core::Event> kind_of_all(const core::BatchView& batch, int group);

bool inputs_are_aligned(const core::Problem& problem);

}  // namespace rapt::gpu
