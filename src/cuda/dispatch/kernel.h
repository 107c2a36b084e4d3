// What a kernel tells the host about itself: the calls that it accepts, how it divides them, how well they suit it, and
// how it is launched. Each kernel's launch.cc has one such description for each name that tuning tables know it by.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "cuda/dispatch/call.h"
#include "cuda/dispatch/instances.h"
#include "cuda/runtime/stream.h"

namespace rapt::gpu {

inline constexpr int kMaxTeam = 4;

// What a launch is made for.
struct Target {
  GpuLimits gpu;
  int sms;  // that the launch may use
  core::Dims dims;
  bool is_batch_invariant;
};

struct Kernel;

// What runs on a launch's blocks, or in a mixed launch on some of them. Each has a schedule of its own.
struct Program {
  core::Tiling tiling;
  int slot_floats;
  bool shares_combine;  // see split_kv.cuh
  bool notes_keys;      // see decode/key_notes.cuh
  int math_warps;       // where the kernel lets the host choose

  size_t scratch_bytes() const { return sizeof(float) * tiling.partial_slots() * slot_floats; }

  // For batch invariance.
  void cut_into_chunks(int least_keys, int blocks_per_sm = 1);
};

struct Launch {
  const Instance* instance;
  LaunchShape shape;
  std::array<Program, 2> all_programs;  // the second is a mixed launch's for decodes
  const Kernel* kernel;
  Features declines;  // although its kernel accepts them
  GpuLimits gpu;

  bool is_mixed() const { return all_programs[1].tiling.parts > 0; }
  std::span<const Program> programs() const { return std::span(all_programs).first(is_mixed() ? 2 : 1); }
  std::span<Program> programs() { return std::span(all_programs).first(is_mixed() ? 2 : 1); }
  const core::Tiling& tiling() const { return all_programs[0].tiling; }
  size_t scratch_bytes() const { return all_programs[0].scratch_bytes() + all_programs[1].scratch_bytes(); }
  bool is_batch_invariant() const { return tiling().has_chunks(); }

  void limit_scratch(size_t bytes);
  bool stores_new_rows(const Call& call) const;
  const Instance& instance_for(const core::Problem& problem) const;
  std::string describe(const core::Problem& problem) const;
};

// How well a call suits a launch. The least wins.
struct Estimate {
  enum Fit : core::uint8_t {
    kBest,  // a special case of the call's kind, for which the launch was made
    kGood,
    kFair,
    kFallback,
    kPoor,
    kHopeless,  // not even worth a tuner's time
  };

  Fit fit;
  double clocks = 0;  // to tell launches of one fit apart

  auto operator<=>(const Estimate&) const = default;  // NOLINT(modernize-use-nullptr): of the implied 0
};

// One launch that is about to be made.
struct Start {
  const CudaStream& stream;
  const Instance& instance;
  LaunchShape shape;
  const Call& call;
  AttentionParams& params;
  const AttentionParams* second_params;

  // With the kernel's arguments after `params`.
  void operator()(const auto&... more) const { stream.launch_with_pdl(instance.function, shape, {&params, &more...}); }
};

struct Kernel {
  std::string_view name;
  Features accepts;
  // Empty if this GPU, this build or the kernel cannot serve the dims.
  std::optional<Launch> (*configure)(const Target& target);
  // With batch invariance, the batch may only choose between launches that give the same bits.
  Estimate (*estimate)(const Launch& launch, const Call& call);
  void (*start)(const Start& start);
  // If some problems need another instantiation than `configure` has found.
  const Instance& (*instance_for)(const Instance& found, const core::Problem& problem) = nullptr;
  // If it may spare a call's new rows their own launch.
  bool (*stores_new_rows)(const core::Tiling& tiling, const core::NewRows& new_rows) = nullptr;
};

// Defined in kernels/registry.cc. Of two with the same estimate, the earlier wins.
std::span<const Kernel* const> all_kernels();

// Of K and V, over all heads.
int key_bytes(const core::Dims& dims);

// What each block would get of a call, in whole KV blocks.
double keys_per_block(const core::Tiling& tiling, const Call& call);

}  // namespace rapt::gpu
