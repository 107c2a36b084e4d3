// The CPU back end. Everything that it is handed has passed validation; it checks page ids and slots itself, and throws
// before it writes anything.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/chores.h"
#include "core/merge_problem.h"
#include "core/planner.h"
#include "core/policy.h"
#include "tuning/choice.h"

namespace rapt::cpu {

inline constexpr std::string_view kKernelName = "cpu";

struct Schedule {
  core::Tiling tiling;
  core::Lookup lookup;
  std::vector<core::Request> requests;
  std::vector<core::Part> parts;
  core::Policy policy;
  std::shared_ptr<const std::vector<core::KeyRange>> spans;  // which the requests point to

  int most_tokens_of_an_item() const {
    int tokens = 0;
    for (const core::Request& request : requests) tokens = core::greater(tokens, request.q_count);
    return core::lesser(tokens, tiling.tile_tokens);
  }
};

Schedule plan(const core::Dims& dims, const core::BatchView& batch, core::Policy policy);
// `choice` is a tuning table's, or null.
void attend(const Schedule& planned, const core::Problem& problem, const core::NewRows& new_rows,
            const tuning::Choice* choice);
std::string describe(const Schedule& usual, const core::Problem& problem, const tuning::Choice* choice);
void append(const core::AppendProblem& problem);
void append_packed(const core::PackingProblem& problem);
void rotate(const core::RotationProblem& problem);
void store_new_rows(const core::NewRows& new_rows);
void merge(const core::MergeProblem& problem);

// The vector instructions and thread count in use, as in "AVX2, 8 threads".
std::string description();

// As tuning tables have it.
std::string device_name();
int thread_count();

}  // namespace rapt::cpu
