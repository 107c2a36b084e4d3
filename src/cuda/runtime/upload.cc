#include "cuda/runtime/upload.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>

namespace rapt::gpu {
namespace {

// CUDA takes up to this much pageable memory into the stream at once. For more it may wait until the stream is idle.
constexpr size_t kMostPageableBytes = 64 << 10;

// Pinned blocks, as many as were ever in flight together. They are never freed, since that waits for the GPU.
class PinnedPool {
 public:
  template <class Fill>
  void copy(char* to, size_t bytes, Fill fill, const CudaStream& stream) {
    const OutsideCapture outside;
    const std::lock_guard lock(mutex_);
    const Block& block = free_block(stream.device().place(), std::bit_ceil(bytes));
    fill(block.data);
    check_status(cudaMemcpyAsync(to, block.data, bytes, cudaMemcpyHostToDevice, stream.handle()), kAction);
    check_status(cudaEventRecord(block.copied, stream.handle()), kAction);
  }

 private:
  static constexpr const char* kAction = "copying index tensors";

  struct Block {
    Device device;
    size_t bytes;
    char* data;
    cudaEvent_t copied;
  };

  const Block& free_block(Device device, size_t bytes) {
    const auto found = std::ranges::find_if(blocks_, [&](const Block& block) {
      return block.device == device && block.bytes >= bytes && cudaEventQuery(block.copied) == cudaSuccess;
    });
    if (found != blocks_.end()) return *found;
    Block block{device, bytes};
    check_status(cudaEventCreateWithFlags(&block.copied, cudaEventDisableTiming), kAction);
    check_status(cudaHostAlloc(reinterpret_cast<void**>(&block.data), bytes, cudaHostAllocDefault), kAction);
    return blocks_.emplace_back(block);
  }

  std::mutex mutex_;
  std::vector<Block> blocks_;
};

struct Placement {
  size_t size = 0;
  size_t offset = 0;
};

}  // namespace

core::BatchView upload(const core::CheckedBatch& batch, Buffer& buffer, Arena& arena, const CudaStream& stream) {
  core::BatchView view = batch.view;
  if (batch.to_upload.empty()) return view;
  core::require(!stream.is_capturing(), "queries, keys: expected index tensors on the GPU while a graph is captured, ",
                "since a replay would not read those on the CPU again");
  // Views of one tensor may start together; the longest serves them all.
  std::map<const void*, Placement> placements;
  for (const auto& [data, size] : batch.to_upload) placements[data].size = std::max(placements[data].size, size);
  size_t bytes = 0;
  for (auto& [data, placement] : placements) {
    placement.offset = core::round_up<size_t>(bytes, 16);
    bytes = placement.offset + placement.size;
  }
  const auto pack = [&](char* to) {
    for (const auto& [data, placement] : placements) std::memcpy(to + placement.offset, data, placement.size);
  };

  char* copy = buffer.reserve(bytes, arena, stream);
  if (bytes <= kMostPageableBytes) {
    std::vector<char> packed(bytes);
    pack(packed.data());
    check_status(cudaMemcpyAsync(copy, packed.data(), bytes, cudaMemcpyHostToDevice, stream.handle()),
                 "copying index tensors");
  } else {
    static PinnedPool pool;
    pool.copy(copy, bytes, pack, stream);
  }

  const auto moved = [&](const void* data) -> const void* {
    const auto found = placements.find(data);
    return found == placements.end() ? data : copy + found->second.offset;
  };
  for (core::IndexArray* array : core::request_tensors(view)) array->data = moved(array->data);
  for (core::IndexArray* array :
       {&view.lookup.page_ids, &view.spans.owners.indptr, &view.spans.begins, &view.table_rows.picks})
    array->data = moved(array->data);
  view.lookup.mask = static_cast<const core::uint8_t*>(moved(view.lookup.mask));
  return view;
}

}  // namespace rapt::gpu
