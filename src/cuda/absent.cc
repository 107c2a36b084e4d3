// Stands in for the CUDA back end in a build without nvcc.
#include "cuda/gpu.h"

namespace rapt::gpu {
namespace {

[[noreturn]] void refuse() {
  core::fail<Error::Kind::kRuntime>("this build of Rapt has no GPU kernels: build it again with nvcc on the PATH");
}

}  // namespace

std::unique_ptr<Plan> make_plan(Device, const core::Dims&, core::Policy, const std::vector<tuning::Choice>&,
                                const Resources&, Stream) {
  refuse();
}
void attend(Device, const core::CheckedBatch&, const core::Problem&, const core::Chores&, core::Policy,
            const tuning::Choice*, const Resources&, Stream) {
  refuse();
}
std::shared_ptr<void> temporary(Device, const Allocator&, std::size_t, Stream) { refuse(); }
void store_new_rows(Device, const core::NewRows&, Stream) { refuse(); }
void merge(Device, const core::MergeProblem&, Stream) { refuse(); }
void check() {}
std::optional<Fault> take_fault() { return std::nullopt; }
void defer_faults(bool) {}
bool is_capturing(Device, Stream) { return false; }
std::vector<std::string> kernel_names() { return {}; }
bool has_kernel(std::string_view) { return false; }
std::string driver_problem() { return {}; }
int device_count() { return 0; }
std::string device_name(Device) { refuse(); }
int sm_count(Device) { refuse(); }
void force_kernel(std::string_view) {}

}  // namespace rapt::gpu
