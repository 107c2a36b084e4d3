// What the host hands to the kernels.
#pragma once

#include "core/dynamic_scheduler.h"
#include "core/items.h"
#include "core/mix.h"

namespace rapt::gpu {

using core::int64_t;
using core::Sparsity;
using core::uint32_t;
using core::uint64_t;

inline constexpr int kWarpSize = 32;

// In the key of an instantiation that finds the type at run time.
inline constexpr DType kAnyType = DType::kByte;

// Up to this many requests, each block of a call without a plan can work out its own part.
inline constexpr int kMaxSelfPlannedRequests = 256;

struct alignas(16) FaultSlot {
  core::Fault fault;
};

// All that a block must know of the batch. As it is on the device, a captured launch follows later plans.
struct Assignment {
  core::Lookup lookup;
  const core::Request* batch_requests;  // these two only in a stored plan
  int64_t batch_size;
  const core::Request* requests;   // those of this block's program; null where blocks plan for themselves
  const uint32_t* entries_before;  // [requests + 1], if the batch is handed out by a queue
  core::Part part;                 // and then only the first of its entries that the block runs
  int workers;                     // in a mixed launch, fewer than the tiling has
  int request_count;
  uint32_t queue_entries;  // 0 for none
  int dense_rows;          // of the whole batch: a Q of up to this many rows has no padding
};

// An assignment, walked as far as the first item.
struct alignas(16) BlockStart {
  Assignment assignment;
  core::Walk walk;
  core::Fault first_fault;  // of a request on the way, which every call must report
  bool has_first_item;
};

// One step further. A block that took it itself would have to fetch the walk's code while memory is at its busiest.
struct SecondItem {
  core::Walk walk;
  bool is_known;  // only if it is of the first item's request, or of the next
};

// The ready record that the planner leaves a block.
struct BlockPlan {
  BlockStart start;
  SecondItem second;
};

inline constexpr int kMaxPlanningWarps = 12;  // of a block that plans for itself
inline constexpr int kPlanCacheWords = 208;   // of 8 bytes, per block

// Where blocks that plan for themselves keep the result for the next call of the same kind.
struct PlanCache {
  uint64_t* entries;
  uint64_t key;  // of all that the plan follows from, except for what these hold:
  struct Watched {
    core::IndexArray array;
    int shift;  // from a request's number to its entry
    int tag;
  } watched[core::kRequestTensors + 3];  // offsets come twice, as begins and as ends
  uint32_t watched_count;
  uint32_t log2_pitch;  // there are at most two to the power of this requests

  // Tells the entries of a request apart.
  static RAPT_HOST_DEVICE int tag_of(const core::BatchView& batch, const core::IndexArray& array, int shift) {
    return static_cast<int>(reinterpret_cast<const char*>(&array) - reinterpret_cast<const char*>(&batch)) + shift;
  }
};

// A term of a checksum: 64 well mixed bits that depend on a value and its place.
RAPT_HOST_DEVICE uint64_t digest_of(uint64_t key, uint64_t value, uint32_t place) {
  constexpr uint64_t kOdd = 0xD6E8FEB86659FD93;
  uint64_t x = (value ^ key) * kOdd;
  x = (x ^ x >> 32) + place;
  x *= kOdd;
  x = (x ^ x >> 32) * kOdd;
  return x ^ x >> 32;
}

// A row of a partial result: its channels, its softmax state, and padding that keeps shared memory free of bank
// conflicts.
RAPT_HOST_DEVICE constexpr int partial_row_floats(int channels) { return channels + 4; }

// Where a launch's blocks leave partial results. Each kernel lays out its slots itself.
struct Partials {
  float* slots;
  int slot_floats;

  RAPT_HOST_DEVICE float* at(int slot) const { return slots + slot * slot_floats; }
  RAPT_HOST_DEVICE float* slot(const core::WorkItem& item, int split) const { return at(item.partial_slot(split)); }
};

// A ticket and two banks: see counters.cuh. Launches that may overlap have different sets.
struct CounterSet {
  static constexpr int kTicketWords = 32;
  static constexpr int kPerSm = 4;  // for one program

  uint32_t* words;
  int bank_size;  // a multiple of 4
  int first;      // of this program's in a bank

  // A mixed launch's decode program needs one more.
  static constexpr int bank_size_for(int sms) { return core::round_up((kPerSm + 1) * sms, 4); }
  RAPT_HOST_DEVICE uint32_t* bank(int index) const { return words + kTicketWords + index * bank_size; }
};

// A cached row lies page * per_page + slot * per_slot units after the first of its head. Such a number takes one
// shuffle.
struct RowNumbering {
  uint32_t unit_bytes;  // 0 if the numbers would not fit
  uint32_t per_page;
  uint32_t per_slot;

  RAPT_HOST_DEVICE uint32_t number(uint32_t page, int slot) const { return page * per_page + slot * per_slot; }
  RAPT_HOST_DEVICE uint64_t offset(uint32_t number) const { return uint64_t{number} * unit_bytes; }
};

struct CacheNumbering {
  RowNumbering k;
  RowNumbering v;

  bool fits() const { return k.unit_bytes != 0 && v.unit_bytes != 0; }
};

// See decode/key_notes.cuh. A note is the offset of a key's row in K, and in V.
struct KeyNotes {
  static constexpr int kPerBlock = 256;
  static constexpr int kUnitBytes = 16;

  int* rows;
  uint32_t end;  // of the notes that lie in this run's cache
  int keys;      // that a block notes; 0 if none are kept
  int row_bytes;
};

inline constexpr int kNanRowBytes = 2 * core::kMaxDim;

struct AttentionParams {
  const BlockPlan* block_plans;  // one per worker, or null to plan from `batch`
  int math_warps;                // of the decode program
  CacheNumbering cached_rows;
  KeyNotes key_notes;
  core::Tiling tiling;
  Partials partials;
  CounterSet counters;
  FaultSlot* fault_slot;
  const char* nan_row;      // stands in for a key whose page is outside the pool; a row of zeros follows, for its value
  bool inputs_are_aligned;  // every row of Q, K and V to 16 bytes
  bool output_is_aligned;   // likewise, and of 16-bit numbers
  bool stores_new_rows;     // these two: see decode/chores.cuh
  bool prefetches;
  float simple_scale;       // to base 2, if one positive scale serves all scores and one factor all values; else 0
  bool is_plain;            // see decode's Form
  bool has_linear_scores;   // then a logit in base 2 is the dot product, times Q's and K's scales and `linear_scale`
  bool has_scales_by_head;  // and those scales depend on nothing but the head
  float linear_scale;
  core::Extents extents;
  core::Problem problem;
  core::BatchView batch;
  PlanCache plan_cache;
};

inline constexpr int kMaxSchedules = 7;

// Which requests a schedule is for.
enum class Role : core::uint8_t { kWhole, kPrefill, kDecode };

// A block of the planner kernel makes each schedule.
struct PlannerParams {
  struct Schedule {
    core::Tiling tiling;
    Role role;
    core::Request* requests;
    int64_t* cost_before;      // [requests + 1]
    uint32_t* entries_before;  // likewise
    BlockPlan* block_plans;
    core::KeyRange* spans;
  };

  core::BatchView batch;
  core::Mix mix;
  int group;
  core::Request* batch_requests;  // for the padding
  bool lists_batch;               // unless that is some schedule's list
  Schedule schedules[kMaxSchedules];
};

inline constexpr int kPlannerThreads = 256;
inline constexpr int kRowKernelThreads = 128;  // of append, rotate and merge
inline constexpr int kPackingThreads = 96;

// A thread of the append kernel takes 16 bytes of one head's new K or V: a run.
struct AppendRuns {
  int channels;
  int of_keys;
  int of_head;  // K's, and then V's
  int blocks_per_row;
};

}  // namespace rapt::gpu
