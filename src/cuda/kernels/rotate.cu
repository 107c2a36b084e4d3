// Norm, rotary embedding and cache append in one launch. A decode step's call is all latency, so a thread makes two
// trips to memory: for its piece of a head, its position and its slot, and then for that position's angles.
#include "cuda/common/code.cuh"
#include "cuda/common/faults.cuh"
#include "cuda/common/quantise.cuh"
#include "cuda/dispatch/rotation_grid.h"

namespace rapt::gpu {
namespace {

using core::kRunChannels;

// A thread's place in a row.
struct Place {
  int side;
  int head;  // past the side's last in an idle thread
  int nth;

  static __device__ Place own(const RotationGrid& grid) {
    const uint32_t thread = blockIdx.x % grid.blocks_per_row * kRowKernelThreads + threadIdx.x;
    const int side = (thread >= grid.first_thread[1]) + (thread >= grid.first_thread[2]);
    const uint32_t within = thread - grid.first_thread[side], head = grid.lanes[side].quotient(within);
    return {side, static_cast<int>(head), static_cast<int>(within - head * grid.lanes[side].value)};
  }

  __device__ bool reports(const core::RotationProblem& problem) const {
    return side == problem.reporting_side() && head == 0 && nth == 0;
  }
};

// A run of eight numbers or none, as loaded. Widening is apart, since a thread stalls at a load's first use.
struct Fetched {
  uint4 low = {};
  uint4 high = {};

  __device__ Fetched(const char* row, DType dtype, core::Run run, bool is_wanted) {
    const auto* from = reinterpret_cast<const uint4*>(row + run.first * (dtype == DType::kFloat32 ? 4 : 2));
    if (is_wanted && run.count > 0) low = __ldca(from);
    if (is_wanted && run.count > 0 && dtype == DType::kFloat32) high = __ldca(from + 1);
  }

  __device__ __forceinline__ void widen(float* to, DType dtype) const {
    const uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < kRunChannels; i += 2) {
      float2 x = dtype == DType::kFloat16 ? ptx::unpack<DType::kFloat16>(words[i / 2])
                                          : ptx::unpack<DType::kBFloat16>(words[i / 2]);
      if (dtype == DType::kFloat32) x = {__uint_as_float(words[i]), __uint_as_float(words[i + 1])};
      to[i] = x.x, to[i + 1] = x.y;
    }
  }
};

// By all lanes of a warp.
__device__ __forceinline__ void normalise(core::PieceValues& x, const core::RotationSide& side, int lanes,
                                          const Fetched (&weights)[2]) {
  float sum = core::sum_of_squares(x);
#pragma unroll 1
  for (int apart = 1; apart < lanes; apart *= 2) sum += __shfl_xor_sync(~0U, sum, apart);
  const float factor = side.norm.factor(sum, side.dim);
  core::PieceValues weight;
  weights[0].widen(weight, side.norm.dtype), weights[1].widen(weight + kRunChannels, side.norm.dtype);
#pragma unroll
  for (int i = 0; i < core::kPieceChannels; ++i) x[i] = x[i] * factor * (side.norm.weight != nullptr ? weight[i] : 1);
}

// A thread per piece.
template <DType kType>
__global__ void __launch_bounds__(kRowKernelThreads, 5)
    rotate(const __grid_constant__ core::RotationProblem problem, const __grid_constant__ RotationGrid grid,
           FaultSlot* fault_slot) {
  prefetch_code();
  const Place place = Place::own(grid);
  const core::RotationSide& side = problem.sides[place.side];
  const core::RotaryTable& table = problem.table;
  const bool has_head = place.head < side.heads;
  const core::Piece piece = side.piece(place.nth);
  const auto [lower, upper] = piece.runs;
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
#pragma unroll 1
  for (int row = blockIdx.x / grid.blocks_per_row; row < problem.rows; row += gridDim.x / grid.blocks_per_row) {
    const char* from = side.from.row(row, place.head);
    const Fetched runs[] = {{from, kType, lower, has_head}, {from, kType, upper, has_head}};
    const bool has_weight = side.norm.weight != nullptr;
    const Fetched weights[] = {{side.norm.weight, side.norm.dtype, lower, has_weight},
                               {side.norm.weight, side.norm.dtype, upper, has_weight}};
    const auto fetched_position =
        table.positions ? table.positions.fetch(int64_t{row} * table.positions.stride) : core::IndexArray::Fetched{};
    const core::Destination destination = problem.destination_of(side, row);
    const int64_t position = table.positions.value_of(fetched_position);
    const Fetched fetched_cos{table.cos.row(position, 0), table.dtype, piece.pairs, table.has(position)};
    const Fetched fetched_sin{table.sin.row(position, 0), table.dtype, piece.pairs, table.has(position)};
    const float scale = side.scale.at(0, has_head ? place.head : 0);
    if (const core::Fault fault = problem.fault_of(row, destination, position); fault && place.reports(problem))
      report(fault_slot, fault);

    core::PieceValues x;
    runs[0].widen(x, kType), runs[1].widen(x + kRunChannels, kType);
    if (side.norm.is_on) normalise(x, side, grid.lanes[place.side].value, weights);
    if (piece.pairs.count > 0) {
      core::Angles cos, sin;
      fetched_cos.widen(cos, table.dtype), fetched_sin.widen(sin, table.dtype);
#pragma unroll
      for (float& value : cos) value = table.has(position) ? value : core::kNaN;
      core::rotate_piece(x, cos, sin, side.pairing.is_interleaved);
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const core::Run run = piece.runs[half];
      if (!has_head || run.count == 0) continue;
      const auto pair = [&](int i) {
        return ptx::pack<kType>(x[half * kRunChannels + i], x[half * kRunChannels + i + 1]);
      };
      const uint4 result = {pair(0), pair(2), pair(4), pair(6)};
      if (side.copy.data != nullptr) *reinterpret_cast<uint4*>(side.copy.row(row, place.head) + 2 * run.first) = result;
      if (!destination.is_written) continue;
      char* to = side.to.row(destination.place, place.head);
      if (side.to_dtype == kType) {
        *reinterpret_cast<uint4*>(to + 2 * run.first) = result;
      } else {
        *reinterpret_cast<uint2*>(to + run.first) = quantise(result, kType, side.to_dtype, scale);
      }
    }
  }
}

// A thread per head.
__global__ void __launch_bounds__(kRowKernelThreads)
    rotate_any(const __grid_constant__ core::RotationProblem problem, const __grid_constant__ RotationGrid grid,
               FaultSlot* fault_slot) {
  const Place place = Place::own(grid);
  const core::RotationSide& side = problem.sides[place.side];
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  if (place.head >= side.heads) return;
  for (int row = blockIdx.x / grid.blocks_per_row; row < problem.rows; row += gridDim.x / grid.blocks_per_row) {
    const core::Destination destination = problem.destination_of(side, row);
    const core::Fault fault = problem.fault_of(row, destination, problem.position_of(row));
    if (fault && place.reports(problem)) report(fault_slot, fault);
    core::rotate_head(problem, side, row, place.head, destination);
  }
}

}  // namespace

const void* rotation_kernel(const RotationGrid& grid, DType dtype) {
  if (!grid.has_thread_per_piece) return reinterpret_cast<const void*>(rotate_any);
  return reinterpret_cast<const void*>(dtype == DType::kFloat16 ? rotate<DType::kFloat16> : rotate<DType::kBFloat16>);
}

}  // namespace rapt::gpu
