// The CUDA back end, in terms that need no CUDA header. Everything that it is handed has passed validation.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/check_batch.h"
#include "core/chores.h"
#include "core/merge_problem.h"
#include "core/policy.h"
#include "tuning/choice.h"

namespace rapt::gpu {

// Each `choice` is a tuning table's, or null. A plan takes only those that it was made with.
class Plan {
 public:
  virtual ~Plan() = default;
  virtual void update(const core::CheckedBatch& batch, Stream stream) = 0;
  virtual void run(const core::CheckedBatch& batch, const core::Problem& problem, const core::Chores& chores,
                   const tuning::Choice* choice, Stream stream) const = 0;
  // For one run, and to be held until that has been made.
  virtual std::shared_ptr<void> temporary(std::size_t bytes, Stream stream) const = 0;
  virtual bool is_captured() const = 0;
  virtual std::string describe(const core::CheckedBatch& batch, const core::Problem& problem,
                               const core::Chores& chores, const tuning::Choice* choice, Stream stream) const = 0;
};

std::unique_ptr<Plan> make_plan(Device device, const core::Dims& dims, core::Policy policy,
                                const std::vector<tuning::Choice>& choices, const Resources& resources, Stream stream);
void attend(Device device, const core::CheckedBatch& batch, const core::Problem& problem, const core::Chores& chores,
            core::Policy policy, const tuning::Choice* choice, const Resources& resources, Stream stream);
std::shared_ptr<void> temporary(Device device, const Allocator& allocate, std::size_t bytes, Stream stream);
void store_new_rows(Device device, const core::NewRows& new_rows, Stream stream);
void merge(Device device, const core::MergeProblem& problem, Stream stream);
void check();
std::optional<Fault> take_fault();
void defer_faults(bool is_on);
bool is_capturing(Device device, Stream stream);

std::vector<std::string> kernel_names();
bool has_kernel(std::string_view name);

// Empty unless a driver is installed and is too old for this build, which CUDA reports like having none.
std::string driver_problem();
int device_count();
std::string device_name(Device device);
int sm_count(Device device);

// For tests and measurements: this kernel serves every call that it can. An empty name restores the usual choice.
void force_kernel(std::string_view name);

}  // namespace rapt::gpu
