// The launches that exist for a shape: each one's kernel, geometry and costs.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/policy.h"
#include "cuda/runtime/device.h"
#include "cuda/dispatch/instances.h"

namespace rapt::gpu {

enum class Variant : core::uint8_t {
  kDecode,
  kPrefill,
  kPrefill64,  // tiles of one warpgroup, to spread a small batch over more SMs
  kMixed,      // prefill blocks beside decode blocks
  kLatent,
  kLatent32,  // tiles of fewer heads: for more tokens each, or to spread a small batch over more SMs
  kStriped,   // 16 rows and half an SM, for the shortest latent calls
  kGeneral,
};

inline constexpr auto kVariantNames = std::to_array<std::string_view>(
    {"decode", "prefill", "prefill-64", "mixed", "latent", "latent-32", "striped", "general"});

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
  int math_warps;  // of a decode program
  bool uses_pdl;

  std::span<const Program> programs() const {
    return std::span(all_programs).first(variant == Variant::kMixed ? 2 : 1);
  }
  size_t scratch_bytes() const { return all_programs[0].scratch_bytes() + all_programs[1].scratch_bytes(); }
  bool is_batch_invariant() const { return all_programs[0].tiling.most_chunks > 0; }
  void limit_scratch(size_t bytes);
  const KernelEntry& kernel_for(const core::Problem& problem) const;  // latent rows have a second form
  std::string describe(const core::Problem& problem) const;
};

// They have at most kMaxSchedules programs.
std::vector<Launch> possible_launches(const DeviceState& device, const core::Dims& dims, core::Policy policy);

core::Mix mix_of(const Launch& launch, const DeviceState& device, const core::Dims& dims);

// Of K and V, over all heads.
int key_bytes(const core::Dims& dims);

}  // namespace rapt::gpu
