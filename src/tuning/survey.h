// What a call reveals to the tuner and to tests, through whichever door it came.
#pragma once

#include "tuning/table.h"

namespace rapt::tuning {

struct Survey {
  Bucket bucket;
  std::vector<Choice> candidates;  // the choices that are worth timing
  std::string launch;              // what ran
};

// While this is set, each of the thread's calls fills it in.
inline constinit thread_local Survey* active_survey = nullptr;

}  // namespace rapt::tuning
