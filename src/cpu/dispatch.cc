#include <omp.h>

#include "core/require.h"
#include "cpu/cpu.h"
#include "cpu/kernel.h"

namespace rapt::cpu {

std::vector<const Kernel*> runnable_kernels() {
  std::vector<const Kernel*> kernels = {&kBaselineKernel};
#ifdef RAPT_X86_KERNELS
  // Every processor with AVX2 has F16C, which not every compiler can ask for.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) kernels.push_back(&kAvx2Kernel);
  if (__builtin_cpu_supports("avx512f")) kernels.push_back(&kAvx512Kernel);
#endif
  return kernels;
}

const Kernel*& active_kernel() {
  static const Kernel* kernel = runnable_kernels().back();
  return kernel;
}

std::string description() {
  const int threads = thread_count();
  return core::text(active_kernel()->name, ", ", threads, threads == 1 ? " thread" : " threads");
}

std::string device_name() { return core::text("CPU with ", active_kernel()->name); }

int thread_count() { return omp_get_max_threads(); }

}  // namespace rapt::cpu
