// Plans a batch for the threads, runs its items, and merges the units that were split.
#include <omp.h>

#include <algorithm>
#include <chrono>
#include <memory>

#include "core/host_plan.h"
#include "core/item_counts.h"
#include "core/key_lists.h"
#include "core/padding.h"
#include "core/score.h"
#include "cpu/cpu.h"
#include "cpu/kernel.h"
#include "cpu/store.h"
#include "cpu/tuned_schedule.h"
#include "tuning/survey.h"

namespace rapt::cpu {
namespace {

using core::SoftmaxState;
using core::WorkItem;
using std::int64_t;

// Threads take parts as they become free, which absorbs slow cores and errors of the cost model.
constexpr int kPartsPerThread = 4;

// Keys are summed per block, blocks per pass and passes per item, so that rounding errors stay small in long rows.
constexpr int kPassKeys = 64 * kBlockKeys;

constexpr int kLeastChunkKeys = 16 * kBlockKeys;
constexpr int kChunkSlots = 8;

// For a core that does 16 multiply-adds and reads 4 bytes of memory per clock.
core::Costs costs_for(const core::Dims& dims) {
  const int channels = dims.head_dim + dims.v_dim;
  const int per_key_and_row = 2 + channels / 16;
  return {.per_unit = 2000,
          .per_key_load = 16 + channels * core::size_of(dims.kv_dtype) / 4,
          .per_key_and_row_block = per_key_and_row,
          .rows_per_block = 1,
          .per_combine = 10'000,
          .per_split = 2000,
          .least_share = 50'000,  // some wakings of a thread
          .slack_percent = 5};
}

std::optional<Schedule> with_stand_ins(const Schedule& planned, const core::StandInView& stand_ins) {
  if (stand_ins.page_ids == nullptr && stand_ins.mask == nullptr) return std::nullopt;
  Schedule schedule = planned;
  if (stand_ins.page_ids != nullptr) schedule.lookup.page_ids.data = stand_ins.page_ids;
  if (stand_ins.mask != nullptr) schedule.lookup.mask = stand_ins.mask;
  return schedule;
}

// Only the pages of picked keys are read.
void raise_faults_of_lists(const core::Lookup& lookup, const core::Problem& problem, const core::Request& request) {
  WorkItem item{.request = request, .keys = {0, problem.dims.listed_keys}};
  const core::ItemLists lists(problem, lookup, item);
  for (item.first_token = 0; item.first_token < request.q_count; ++item.first_token) {
    for (item.kv_head = 0; item.kv_head < problem.dims.kv_heads; ++item.kv_head) {
      const core::ListLengths lengths = lists.lengths();
      for (int place = 0, end = lists.end(); place < end; ++place) {
        const core::Pick pick = lists.pick(place, lists.fetch(place), lengths);
        if (pick.is_seen() && !pick.is_in(lists.source(place < problem.sparse.first_places ? 0 : 1)))
          lists.fault_of(place, pick).raise();
      }
    }
  }
}

void raise_faults(const Schedule& schedule, const core::Problem& problem) {
  const core::Lookup& lookup = schedule.lookup;
  for (const core::Request& request : schedule.requests) {
    core::request_fault(core::Extents::of(problem), lookup, request).raise();
    if (problem.dims.listed_keys > 0) {
      raise_faults_of_lists(lookup, problem, request);
      continue;
    }
    for (int64_t key = 0; key < request.cached_count; key += lookup.page_size.value) {
      const int64_t page = core::locate_key(lookup, request.page_begin, static_cast<int>(key)).page;
      if (!core::is_in_pool(page, problem.cached.pages)) core::page_fault(lookup, request.index, page).raise();
    }
  }
}

void fill_padding(const Schedule& schedule, const core::Problem& problem) {
  if (!problem.out.fills_out_padding && !problem.out.fills_lse_padding) return;
  int row = 0;
  const auto fill_up_to = [&](int end) {
    for (; row < end; ++row) core::fill_padding_row(problem, row, 0, 1);
  };
  for (const core::Request& request : schedule.requests) {
    if (request.q_count == 0) continue;
    fill_up_to(request.q_begin);
    row = request.q_begin + request.q_count;
  }
  fill_up_to(problem.q_rows);
}

std::uint64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Equal arrays that start on cache lines. They hold garbage, so one that is never used costs no physical memory.
template <class T>
class Arrays {
 public:
  Arrays(int count, int size)
      : stride_(core::round_up<std::size_t>(size, kLineBytes / sizeof(T))),
        data_(static_cast<T*>(::operator new(count* stride_ * sizeof(T), kAlignment))) {}

  T* operator[](int index) const { return data_.get() + index * stride_; }

 private:
  static constexpr std::align_val_t kAlignment{kLineBytes};
  struct Free {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };

  std::size_t stride_;
  std::unique_ptr<T, Free> data_;
};

class SumsPool {
 public:
  SumsPool(int count, int rows, int v_dim) : states_(count, rows), values_(count, rows * padded(v_dim)) {}

  Sums operator[](int index) const { return {states_[index], values_[index]}; }

 private:
  Arrays<SoftmaxState> states_;
  Arrays<float> values_;
};

class WorkspacePool {
 public:
  WorkspacePool(int count, int rows, const core::Dims& dims)
      : q_(count, rows * padded(dims.head_dim)),
        scores_(count, rows * kBlockKeys),
        k_rows_(count, kLineFloats * padded(dims.head_dim)),
        k_or_v_(count, kBlockKeys * padded(std::max(dims.head_dim, dims.v_dim))) {}

  Workspace operator[](int index) const { return {q_[index], scores_[index], k_rows_[index], k_or_v_[index]}; }

 private:
  Arrays<float> q_;
  Arrays<float> scores_;
  Arrays<float> k_rows_;
  Arrays<float> k_or_v_;
};

// Parts past the end of the batch are empty.
int parts_in_use(const Schedule& schedule) {
  return static_cast<int>(std::ranges::count_if(
      schedule.parts, [&](const core::Part& part) { return part.begin.request < std::ssize(schedule.requests); }));
}

std::vector<double> rope_frequencies(const core::Problem& problem) {
  std::vector<double> frequencies(problem.score.has_rope ? problem.dims.head_dim / 2 : 0);
  for (int pair = 0; pair < std::ssize(frequencies); ++pair) {
    frequencies[pair] = core::rope_frequency(problem.score, pair, problem.dims.head_dim);
  }
  return frequencies;
}

// One call. The constructor does all the allocating, so that nothing throws among the threads.
class Run {
 public:
  Run(const Schedule& schedule, const core::Problem& problem)
      : schedule_(schedule),
        problem_(problem),
        kernel_(*active_kernel()),
        rope_frequencies_(rope_frequencies(problem)),
        parts_(parts_in_use(schedule)),
        threads_(parts_ > 1 ? schedule.policy.workers_of(thread_count()) : 1),
        most_rows_(schedule.most_tokens_of_an_item() * schedule.tiling.tile_heads),
        workspaces_(threads_, most_rows_, problem.dims),
        pass_sums_(threads_, most_rows_, problem.dims.v_dim),
        unit_sums_(threads_, most_rows_, problem.dims.v_dim),
        partials_(schedule.tiling.has_chunks() ? schedule.tiling.partial_slots() : 2 * parts_, most_rows_,
                  problem.dims.v_dim),
        split_units_(parts_) {}

  void execute() {
    std::fill_n(problem_.trace.words, problem_.trace.size, 0);
    const std::uint64_t start = problem_.trace ? nanoseconds() : 0;
#pragma omp parallel num_threads(threads_)
    {
      core::TraceWriter writer{.since = start};
#pragma omp for schedule(dynamic)
      for (int part = 0; part < parts_; ++part) {
        core::Walk walk{};
        core::for_each_item(
            core::Extents::of(problem_), schedule_.tiling, schedule_.lookup, schedule_.requests.data(),
            schedule_.parts[part], part, walk,
            [&](const WorkItem& item) {
              traced(writer, core::event_of_request(item.request.q_count, problem_.dims.group),
                     [&] { run_item(item, omp_get_thread_num()); });
              if (item.splits > 1 && item.arrivals == item.splits)
                traced(writer, core::Event::kReduction, [&] { combine_splits(item); });
            },
            [](core::Fault) {});
      }
#pragma omp for schedule(dynamic) nowait
      for (int part = 0; part < parts_; ++part) {
        if (split_units_[part].splits > 1)
          traced(writer, core::Event::kReduction, [&] { combine_splits(split_units_[part]); });
      }
    }
  }

 private:
  template <class Work>
  void traced(core::TraceWriter& writer, core::Event event, Work work) const {
    const auto now = [&] {
      const auto thread = static_cast<std::uint32_t>(omp_get_thread_num());
      return core::Stamp{thread, static_cast<std::uint32_t>(threads_), thread, nanoseconds()};
    };
    if (problem_.trace) writer.begin(problem_.trace, now(), event);
    work();
    if (problem_.trace) writer.end(problem_.trace, now());
  }

  void run_item(const WorkItem& item, int thread) {
    const bool has_own_slot = item.splits > 1 && !item.follows_chunks;
    Sums total = has_own_slot ? partials_[item.partial_slot(item.split)] : unit_sums_[thread];
    std::fill_n(total.states, item.rows(), SoftmaxState::empty());
    std::fill_n(total.values, item.rows() * padded(problem_.dims.v_dim), 0);

    const bool has_lists = problem_.dims.listed_keys > 0;
    const int cached_count = has_lists ? item.keys.end : item.request.cached_count;
    const int first_key = has_lists ? 0 : item.request.first_key;
    const int end = has_lists ? core::ItemLists(problem_, schedule_.lookup, item).end() : item.keys.end;
    for (core::KeyRange keys{item.keys.begin, 0}; keys.begin < end; keys.begin = keys.end) {
      const bool is_cached = keys.begin < cached_count;
      const core::SourceView& source = is_cached ? problem_.cached : problem_.fresh;
      const int pass_end = keys.begin + kPassKeys - (keys.begin - first_key) % kPassKeys;
      keys.end = std::min({pass_end, end, is_cached ? cached_count : end});
      kernel_.attend(
          {problem_, schedule_.lookup, item, source, keys, rope_frequencies_.data(), schedule_.tiling.has_chunks()},
          workspaces_[thread], pass_sums_[thread]);
      absorb(total, pass_sums_[thread], item.rows(), source.v_scale.at(item.request.index, item.kv_head));
    }

    if (item.follows_chunks) {
      absorb(partials_[item.partial_slot(0)], total, item.rows(), 1);
      total = partials_[item.partial_slot(0)];
    }
    if (item.splits == 1) {
      finish(item, total);
    } else if (item.arrivals > 0 && item.arrivals < item.splits && item.split == item.splits - 1) {
      split_units_[item.first_worker] = item;
    }
  }

  void combine_splits(const WorkItem& unit) const {
    const Sums total = partials_[unit.partial_slot(0)];
    for (int split = 1; split < unit.splits; ++split) {
      absorb(total, partials_[unit.partial_slot(split)], unit.rows(), 1);
    }
    finish(unit, total);
  }

  void absorb(const Sums& total, const Sums& more, int rows, float v_scale) const {
    const std::ptrdiff_t stride = padded(problem_.dims.v_dim);
    for (int row = 0; row < rows; ++row) {
      const float own_factor = total.states[row].raise_to(more.states[row].reference);
      const float factor = total.states[row].absorb(more.states[row]) * v_scale;
#pragma omp simd
      for (std::ptrdiff_t at = row * stride; at < (row + 1) * stride; ++at) {
        total.values[at] = total.values[at] * own_factor + more.values[at] * factor;
      }
    }
  }

  void finish(const WorkItem& item, const Sums& total) const {
    const core::OutputView& out = problem_.out;
    const std::ptrdiff_t stride = padded(problem_.dims.v_dim);
    for (int row = 0; row < item.rows(); ++row) {
      const int token = item.first_token + row / item.heads;
      const int head = item.first_head + row % item.heads;
      const SoftmaxState state = total.states[row];
      const core::RowResult result = core::finish_row(problem_, item.request, token, head, state);
      // n / n is 1, where n * (1 / n) may not be. So divide, and take from the factor only what a sink has left.
      const float sum = state.sum == 0 ? 1 : state.sum;
      const float left_by_sink = result.factor / (1 / sum);
      const float* values = total.values + row * stride;
      store_row(out.rows.row(item.request.q_begin + token, head), out.dtype, problem_.dims.v_dim,
                [=](int channel) { return values[channel] / sum * left_by_sink; });
      core::store_statistics(problem_, item.request, token, head, state, result.lse);
    }
  }

  const Schedule& schedule_;
  const core::Problem& problem_;
  const Kernel& kernel_;
  std::vector<double> rope_frequencies_;
  int parts_;
  int threads_;
  int most_rows_;
  WorkspacePool workspaces_;
  SumsPool pass_sums_;
  SumsPool unit_sums_;
  SumsPool partials_;
  std::vector<WorkItem> split_units_;  // that parts share: the last split of each, under its first part
};

}  // namespace

Schedule plan(const core::Dims& dims, const core::BatchView& batch, core::Policy policy) {
  const int parts = kPartsPerThread * policy.workers_of(thread_count());
  const auto spans = std::make_shared<std::vector<core::KeyRange>>();
  Schedule schedule{core::Tiling::of(dims, kTileRows, kBlockKeys, parts, 1, costs_for(dims)),
                    batch.lookup,
                    core::resolve_requests(batch, *spans),
                    {},
                    policy,
                    spans};
  if (policy.is_batch_invariant) schedule.tiling = schedule.tiling.in_chunks(kLeastChunkKeys, kChunkSlots);
  schedule.parts = core::plan_parts(schedule.tiling, schedule.requests);
  return schedule;
}

void attend(const Schedule& planned, const core::Problem& problem, const core::NewRows& new_rows,
            const tuning::Choice* choice) {
  const std::optional<Schedule> redirected = with_stand_ins(planned, problem.stand_ins);
  const Schedule& usual = redirected ? *redirected : planned;
  raise_faults(usual, problem);
  store_new_rows(new_rows);
  const std::optional<Schedule> tuned = tuned_schedule(usual, problem.dims, choice);
  if (tuning::Survey* survey = tuning::active_survey) {
    survey->candidates = candidates(usual, problem.dims);
    survey->launch = describe(usual, problem, choice);
  }
  Run(tuned ? *tuned : usual, problem).execute();
  fill_padding(usual, problem);
}

std::string describe(const Schedule& usual, const core::Problem& problem, const tuning::Choice* choice) {
  const std::optional<Schedule> tuned = tuned_schedule(usual, problem.dims, choice);
  const Schedule& schedule = tuned ? *tuned : usual;
  core::ItemCounts counts;
  for (int part = 0; part < std::ssize(schedule.parts); ++part) {
    counts.add_part(core::Extents::of(problem), schedule.tiling, schedule.lookup, schedule.requests.data(),
                    schedule.parts[part], part, false);
  }
  return core::text(kKernelName, ": ", description(), tuning::describe_use(tuned ? choice : nullptr), "; ",
                    counts.describe());
}

}  // namespace rapt::cpu
