#pragma once

#include <stdexcept>
#include <string>

namespace rapt {

// All that Rapt throws. The message names the argument, what was expected and what came.
class Error : public std::runtime_error {
 public:
  enum class Kind {
    kValue,    // a wrong shape, stride, device, index or option
    kType,     // a wrong element type
    kRuntime,  // CUDA failed, or this build lacks what the call needs
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

}  // namespace rapt
