// The part of the back end that is compiled once per instruction set.
#pragma once

#include <vector>

#include "core/items.h"
#include "core/softmax.h"

namespace rapt::cpu {

// A tile's queries, scores and sums stay in L2, and a block of its keys or values in L1.
inline constexpr int kTileRows = 192;
inline constexpr int kBlockKeys = 64;

// Rows of floats are padded to whole cache lines, and so to whole vectors of any width.
inline constexpr int kLineBytes = 64;
inline constexpr int kLineFloats = kLineBytes / sizeof(float);
RAPT_HOST_DEVICE constexpr int padded(int dim) { return core::round_up(dim, kLineFloats); }

// An item's rows against some of its keys, which are all cached or all fresh, or places of its lists.
struct Pass {
  const core::Problem& problem;
  const core::Lookup& lookup;
  const core::WorkItem& item;
  const core::SourceView& source;
  core::KeyRange keys;
  const double* rope_frequencies;  // per pair of channels
  bool is_batch_invariant;
};

// Softmax states, and the values summed under their weights.
struct Sums {
  core::SoftmaxState* states;  // [rows]
  float* values;               // [rows, padded V dim]
};

// One thread's scratch.
struct Workspace {
  float* q;       // [rows, padded dim]
  float* scores;  // [rows, kBlockKeys]: S, and then P
  float* k_rows;  // [kLineFloats, padded dim]
  float* k_or_v;  // a block of K transposed, [padded dim, kBlockKeys], and then of V, [kBlockKeys, padded V dim]
};

struct Kernel {
  const char* name;
  // Overwrites `sums`. The scale of V is left to the caller.
  void (*attend)(const Pass& pass, const Workspace& workspace, const Sums& sums);
  void (*widen)(const char* from, DType type, int count, float* to);
};

// One build of kernel.cc each. All but the first exist on x86-64 only.
extern const Kernel kBaselineKernel;
extern const Kernel kAvx2Kernel;
extern const Kernel kAvx512Kernel;

// The builds that this processor can run, the widest last.
std::vector<const Kernel*> runnable_kernels();

// The widest, unless a test has assigned another.
const Kernel*& active_kernel();

}  // namespace rapt::cpu
