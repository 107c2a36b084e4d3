// The tensor cores cut each addend off below the sum's last bits, so a row's sum loses a thousandth over 131,072 keys.
// A long job therefore moves its accumulators aside now and then, and takes them back for its last step. They wait in
// local memory, which needs no scratch and no barrier.
#pragma once

#include "cuda/common/params.h"
#include "cuda/ptx/barrier.cuh"

namespace rapt::gpu::tile {

// The steps before which that happens. Chunks are short enough, and their bits must not depend on a job's last step.
template <int kKvBlockKeys>
struct Checkpoints {
  static constexpr int kPeriod = kKvBlockKeys > 80 ? 128 : 256;  // the power of two that is nearest to 16,384 keys

  static __device__ bool have_begun(const core::Tiling& tiling, int step) {
    return step >= kPeriod && !tiling.has_chunks();
  }
  static __device__ bool is_one(const core::Tiling& tiling, int step, int steps) {
    return have_begun(tiling, step) && (step % kPeriod == 0 || step == steps - 1);
  }
  // Or a step that none comes before.
  static __device__ int next(int step, int steps) {
    const int periodic = (step | (kPeriod - 1)) + 1;
    return step >= kPeriod && step < steps - 1 ? min(periodic, steps - 1) : periodic;
  }
};

template <int kKvBlockKeys, int kCount, int kLoadsInFlight>
class EarlierSums {
 public:
  // Once the checkpoints have begun: at each of them, and before any other step that rescales the accumulators `o` by
  // factor_of(i). The caller then does that.
  template <class FactorOf>
  __device__ __forceinline__ void follow(float (&o)[kCount], int step, int steps, FactorOf factor_of) {
    constexpr int kPeriod = Checkpoints<kKvBlockKeys>::kPeriod;
    const bool has_any = step > kPeriod, takes_back = step == steps - 1, moves = step % kPeriod == 0 && !takes_back;
    float4* vectors = vectors_ + ptx::unhoisted_value(0);  // or they would be registers
#pragma unroll
    for (int v = 0; v < kCount / 4; ++v) {
      const float4 x = has_any ? vectors[v] : float4{};
      float earlier[] = {x.x, x.y, x.z, x.w};
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        float& own = o[4 * v + k];
        const float both = earlier[k] + own;
        earlier[k] = (moves ? both : earlier[k]) * factor_of(4 * v + k);
        own = moves ? 0 : (takes_back ? both : own);
      }
      vectors[v] = {earlier[0], earlier[1], earlier[2], earlier[3]};
      if ((v + 1) % kLoadsInFlight == 0) ptx::keep_order();  // or ptxas would run out of registers
    }
  }

 private:
  float4 vectors_[kCount / 4];
};

}  // namespace rapt::gpu::tile
