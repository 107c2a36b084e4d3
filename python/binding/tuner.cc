#include "tuner.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "api/internal.h"

namespace rapt::binding {
namespace {

namespace nb = nanobind;
using Path = std::filesystem::path;
using tuning::Bucket;
using tuning::Choice;
using tuning::Survey;

class SurveyScope {
 public:
  explicit SurveyScope(Survey& survey) { tuning::active_survey = &survey; }
  SurveyScope(const SurveyScope&) = delete;
  SurveyScope& operator=(const SurveyScope&) = delete;
  ~SurveyScope() { tuning::active_survey = nullptr; }
};

Survey survey(const nb::callable& call) {
  Survey survey{};
  {
    const SurveyScope scope(survey);
    call();
  }
  return survey;
}

void apply_choice(const Bucket& bucket, const std::optional<Choice>& choice) {
  api::apply_entries(choice ? std::vector<tuning::Entry>{{bucket, choice}} : std::vector<tuning::Entry>{});
}

void add_to_table(const Path& path, const Bucket& bucket, const std::optional<Choice>& choice,
                  const std::vector<std::tuple<std::string, double, double>>& cases) {
  tuning::Winner winner{bucket, choice};
  for (const auto& [name, default_us, tuned_us] : cases) winner.measurements.push_back({name, default_us, tuned_us});
  tuning::add_to_table(path, {&winner, 1});
}

}  // namespace

void bind_tuner(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<Bucket>(module, "Bucket").def("__str__", &Bucket::describe);
  nb::class_<Choice>(module, "Choice").def("__str__", &Choice::describe);
  nb::class_<Survey>(module, "Survey")
      .def_ro("bucket", &Survey::bucket)
      .def_ro("candidates", &Survey::candidates, nb::rv_policy::copy)
      .def_ro("launch", &Survey::launch);
  module.def("load_tuning", load_tuning, unlocked);
  module.def("survey", survey);
  module.def("apply_choice", apply_choice, nb::arg(), nb::arg().none());
  module.def(
      "prepare_table", [](const Path& path) { tuning::add_to_table(path, {}); }, unlocked);
  module.def("add_to_table", add_to_table, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), unlocked);
}

}  // namespace rapt::binding
