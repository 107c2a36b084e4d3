#include "api/tuning.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "cpu/cpu.h"
#include "cuda/gpu.h"
#include "rapt/tuning.h"
#include "tuning/survey.h"

namespace rapt::api {
namespace {

using ChoicesByDevice = std::map<int, std::shared_ptr<const Tuning::Choices>>;  // by CUDA index

std::string name_of(Device device) { return device.is_cpu() ? cpu::device_name() : gpu::device_name(device); }

bool has_kernel(Device device, std::string_view name) {
  return device.is_cpu() ? name == cpu::kKernelName : gpu::has_kernel(name);
}

void add_item(std::string& list, std::string_view separator, std::string_view item) {
  list.append(list.empty() ? "" : separator).append(item);
}

// A table's entries, shared out over this machine's devices.
class Placement {
 public:
  explicit Placement(std::span<const tuning::Entry> entries) {
    const auto is_for_cpu = [&](const tuning::Entry& entry) { return entry.bucket.is_on(devices_.begin()->second); };
    // Asking for GPUs starts their driver, after which a process cannot fork and use them.
    has_asked_for_gpus_ = !std::ranges::all_of(entries, is_for_cpu);
    const int gpus = has_asked_for_gpus_ ? gpu::device_count() : 0;
    for (int index = 0; index < gpus; ++index) devices_[index] = name_of({index});
    for (size_t index = 0; index < entries.size(); ++index) place(entries[index], index + 1);
  }

  ChoicesByDevice choices() const {
    ChoicesByDevice shared;
    for (const auto& [index, own] : choices_) shared[index] = std::make_shared<const Tuning::Choices>(own);
    return shared;
  }

  std::string warning() const {
    std::string warning, absent, present;
    for (const std::string& name : absent_devices_) add_item(absent, " and ", core::text("'", name, "'"));
    for (const auto& [index, name] : devices_) add_item(present, " and ", core::text("'", name, "'"));
    if (!absent.empty()) warning = core::text("the entries for ", absent, " are not applied: Rapt runs on ", present);
    if (const std::string problem = has_asked_for_gpus_ ? gpu::driver_problem() : ""; !problem.empty())
      add_item(warning, "; ", problem);
    if (!unknown_entries_.empty())
      add_item(warning, "; ", "this release of Rapt does not know the choice of " + unknown_entries_);
    return warning;
  }

 private:
  void place(const tuning::Entry& entry, size_t number) {
    const auto& [bucket, choice] = entry;
    bool is_present = false, is_known = false;
    for (const auto& [index, name] : devices_) {
      if (!bucket.is_on(name)) continue;
      is_present = true;
      if (!choice || !has_kernel({index}, choice->kernel)) break;
      is_known = true;
      choices_[index][bucket.key] = *choice;
    }
    if (is_present && !is_known) add_item(unknown_entries_, ", ", core::text("entry ", number));
    if (!is_present && std::ranges::count(absent_devices_, bucket.device) == 0)
      absent_devices_.push_back(bucket.device);
  }

  std::map<int, std::string> devices_ = {{Device{}.cuda_index, name_of({})}};
  std::map<int, Tuning::Choices> choices_;
  std::vector<std::string> absent_devices_;
  std::string unknown_entries_;
  bool has_asked_for_gpus_;
};

std::string about(const std::filesystem::path& path, const std::string& warning) {
  return warning.empty() ? "" : core::text(path.string(), ": ", warning);
}

class TableInForce {
 public:
  std::shared_ptr<const Tuning::Choices> choices_of(Device device) {
    if (is_known_to_be_empty_) return nullptr;
    const std::lock_guard lock(mutex_);
    if (!choices_) set(from_environment());
    const auto found = choices_->find(device.cuda_index);
    return found == choices_->end() ? nullptr : found->second;
  }

  void replace(ChoicesByDevice choices) {
    const std::lock_guard lock(mutex_);
    set(std::move(choices));
  }

 private:
  static ChoicesByDevice from_environment() try {
    const char* path = std::getenv("RAPT_TUNING");
    if (path == nullptr || *path == '\0') return {};
    const Placement placement(tuning::read_table(path));
    if (const std::string warning = about(path, placement.warning()); !warning.empty())
      std::fprintf(stderr, "rapt: warning: RAPT_TUNING: %s\n", warning.c_str());
    return placement.choices();
  } catch (const Error& error) {
    throw Error(error.kind(), core::text("RAPT_TUNING: ", error.what()));
  }

  void set(ChoicesByDevice choices) {
    is_known_to_be_empty_ = choices.empty();
    choices_ = std::make_unique<ChoicesByDevice>(std::move(choices));
  }

  std::atomic<bool> is_known_to_be_empty_ = false;  // spares most processes the lock
  std::mutex mutex_;
  std::unique_ptr<ChoicesByDevice> choices_;  // null until the first call or load
};

constinit TableInForce table_in_force;

}  // namespace

Tuning::Tuning(Device device, core::Policy policy)
    : device_(device),
      policy_(policy),
      choices_(policy.is_batch_invariant ? nullptr : table_in_force.choices_of(device)) {}

int Tuning::workers() const {
  return policy_.workers_of(device_.is_cpu() ? cpu::thread_count() : gpu::sm_count(device_));
}

const tuning::Choice* Tuning::find(const core::CheckedBatch& batch, const core::Problem& problem) const {
  if (problem.dims.listed_keys > 0) return nullptr;  // a table's keys are of dense calls
  tuning::Survey* survey = tuning::active_survey;
  if (survey != nullptr) survey->bucket = {name_of(device_), tuning::Key::of(batch, problem, workers())};
  if (!choices_) return nullptr;
  const auto found = choices_->find(tuning::Key::of(batch, problem, workers()));
  return found == choices_->end() ? nullptr : &found->second;
}

std::vector<tuning::Choice> Tuning::choices_for_plan(const core::Dims& dims, const core::CheckedBatch& batch) const {
  if (!choices_ || dims.listed_keys > 0) return {};
  const auto own = tuning::PlanKey::of(dims, batch, workers());
  std::vector<tuning::Choice> choices;
  for (const auto& [key, choice] : *choices_) {
    if (key.plan == own && std::ranges::count(choices, choice) == 0) choices.push_back(choice);
  }
  return choices;
}

std::string apply_entries(std::span<const tuning::Entry> entries) {
  const Placement placement(entries);
  table_in_force.replace(placement.choices());
  return placement.warning();
}

}  // namespace rapt::api

std::string rapt::load_tuning(const std::filesystem::path& path) {
  return api::about(path, api::apply_entries(path.empty() ? std::vector<tuning::Entry>() : tuning::read_table(path)));
}
