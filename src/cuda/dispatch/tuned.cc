#include "cuda/dispatch/tuned.h"

#include <algorithm>
#include <optional>

#include "tuning/survey.h"

namespace rapt::gpu {
namespace {

std::string_view name_of(const Launch& launch) { return launch.kernel->name; }

// One of the `usual` launches, changed as the choice says. Empty if this build or this device cannot do that.
std::optional<Launch> tuned_launch(const std::vector<Launch>& usual, const tuning::Choice& choice) {
  const auto named = std::ranges::find(usual, choice.kernel, name_of);
  if (named == usual.end() || choice.tile_rows != 0) return std::nullopt;
  std::optional<Launch> launch = *named;
  bool has_effect = false;
  for (Program& program : launch->programs()) {
    const std::optional<core::Tiling> tiling = tuning::with_split(program.tiling, choice.split);
    if (tiling) program.tiling = *tiling, has_effect = true;
  }
  return has_effect ? launch : std::nullopt;
}

std::vector<tuning::Choice> candidates(const std::vector<Launch>& launches, const Call& call) {
  std::vector<tuning::Choice> choices;
  for (const Kernel* kernel : all_kernels()) {
    const auto usual = std::ranges::find(launches, kernel, &Launch::kernel);
    if (usual == launches.end() || !may_replace_choice(*usual, call)) continue;
    if (kernel->estimate(*usual, call).fit == Estimate::kHopeless) continue;
    for (const tuning::Split split : tuning::kSplits) {
      const tuning::Choice choice{.kernel = std::string(kernel->name), .split = split};
      if (tuned_launch(launches, choice)) choices.push_back(choice);
    }
  }
  return choices;
}

}  // namespace

std::vector<TunedLaunch> add_tuned(std::vector<Launch>& launches, const std::vector<tuning::Choice>& choices) {
  std::vector<TunedLaunch> tuned;
  for (const tuning::Choice& choice : choices) {
    const std::optional<Launch> launch = tuned_launch(launches, choice);
    if (!launch) continue;
    if (choice.split == tuning::Split::kDefault) {
      const auto usual = std::ranges::find(launches, launch->kernel, &Launch::kernel);
      tuned.push_back({choice, static_cast<size_t>(usual - launches.begin())});
    } else {
      tuned.push_back({choice, launches.size()});
      launches.push_back(*launch);
    }
  }
  return tuned;
}

Pick pick_launch(const std::vector<Launch>& launches, const std::vector<TunedLaunch>& tuned, const Call& call,
                 const tuning::Choice* choice) {
  const auto own = choice != nullptr ? std::ranges::find(tuned, *choice, &TunedLaunch::choice) : tuned.end();
  if (own != tuned.end() && may_replace_choice(launches[own->index], call)) return {own->index, choice};
  return {choose_launch(launches, call), nullptr};
}

void fill_survey(const std::vector<Launch>& launches, const Call& call, Pick taken) {
  tuning::Survey* survey = tuning::active_survey;
  if (survey == nullptr) return;
  survey->candidates = candidates(launches, call);
  survey->launch = launches[taken.index].describe(call.problem) + tuning::describe_use(taken.choice);
}

}  // namespace rapt::gpu
