#include "cuda/dispatch/select.h"

#include <atomic>

#include "cuda/gpu.h"

namespace rapt::gpu {
namespace {

constinit std::atomic<const Kernel*> forced_kernel = nullptr;

const Kernel* find_kernel(std::string_view name) {
  const auto found = std::ranges::find(all_kernels(), name, &Kernel::name);
  return found == all_kernels().end() ? nullptr : *found;
}

bool serves(const Launch& launch, const Call& call) {
  return launch.kernel->accepts.without(launch.declines).has_all(call.features);
}

}  // namespace

std::vector<Launch> possible_launches(const GpuLimits& gpu, const core::Dims& dims, core::Policy policy) {
  const Target target{gpu, policy.workers_of(gpu.sms), dims, policy.is_batch_invariant};
  std::vector<Launch> launches;
  launches.reserve(kMaxSchedules);
  for (const Kernel* kernel : all_kernels()) {
    std::optional<Launch> launch = kernel->configure(target);
    if (!launch) continue;
    launch->kernel = kernel, launch->gpu = gpu;
    launch->shape.is_in_pairs = launch->shape.blocks % 2 == 0;
    // The blocks of an early launch would wait on the SMs that are meant to stay free.
    launch->shape.allows_pdl = target.sms == gpu.sms;
    launches.push_back(*launch);
  }
  return launches;
}

size_t choose_launch(const std::vector<Launch>& launches, const Call& call) {
  const Kernel* wanted = forced_kernel;
  const Launch* best = nullptr;
  Estimate least{};
  for (const Launch& launch : launches) {
    if (!serves(launch, call)) continue;
    if (launch.kernel == wanted) return &launch - launches.data();
    const Estimate estimate = launch.kernel->estimate(launch, call);
    if (best != nullptr && estimate >= least) continue;
    best = &launch;
    least = estimate;
  }
  if (best != nullptr) return best - launches.data();
  core::fail<Error::Kind::kRuntime>("this build of Rapt has no kernel for ", call.problem.dims.dtype, " at head_dim ",
                                    call.problem.dims.head_dim, ": it was made with RAPT_KERNELS set");
}

// A table's choice is for the present batch.
bool may_replace_choice(const Launch& launch, const Call& call) {
  return forced_kernel == nullptr && serves(launch, call) && !call.may_meet_any_mix();
}

bool has_kernel(std::string_view name) { return find_kernel(name) != nullptr; }

void force_kernel(std::string_view name) {
  core::require(name.empty() || has_kernel(name), "name: no kernel is called '", name, "'");
  forced_kernel = find_kernel(name);
}

}  // namespace rapt::gpu
