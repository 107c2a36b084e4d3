// The tuning table that is in force, and a call's choice from it.
#pragma once

#include <map>
#include <memory>

#include "core/policy.h"
#include "tuning/table.h"

namespace rapt::api {

// One device's share of the table at one moment. Loading another table does not change it.
class Tuning {
 public:
  using Choices = std::map<tuning::Key, tuning::Choice>;

  Tuning(Device device, core::Policy policy);

  // Null if the table has none. It lives as long as this does.
  const tuning::Choice* find(const core::CheckedBatch& batch, const core::Problem& problem) const;

  // All that `find` may return for a plan with this batch's shape and window, each once.
  std::vector<tuning::Choice> choices_for_plan(const core::Dims& dims, const core::CheckedBatch& batch) const;

 private:
  int workers() const;

  Device device_;
  core::Policy policy_;
  std::shared_ptr<const Choices> choices_;
};

// Like load_tuning, for entries in memory.
std::string apply_entries(std::span<const tuning::Entry> entries);

}  // namespace rapt::api
