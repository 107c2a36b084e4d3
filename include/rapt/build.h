#pragma once

#include <string>
#include <vector>

namespace rapt {

// What this build can do on this machine.
struct BuildInfo {
  std::vector<std::string> gpu_kernels;  // none in a build without nvcc
  std::string driver_problem;            // empty unless the installed driver is too old for them
  std::string cpu;                       // the vector instructions and threads of the CPU back end
};

BuildInfo build_info();

}  // namespace rapt
