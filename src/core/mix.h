// A mixed batch: some workers run the prefill program on its long queries, while the others decode the rest.
#pragma once

#include <cmath>

#include "core/costs.h"

namespace rapt::core {

// What some requests would cost either program.
struct MixLoad {
  int64_t prefill;
  int64_t prefill_under_load;  // while memory is busy, and gives each SM no more than an even share
  int64_t decode;              // per team
  int64_t decode_as_prefill;   // the same requests, were the prefill program to take them too
  int64_t memory;              // in clocks of one SM at that share

  RAPT_HOST_DEVICE MixLoad operator+(const MixLoad& other) const {
    return {prefill + other.prefill, prefill_under_load + other.prefill_under_load, decode + other.decode,
            decode_as_prefill + other.decode_as_prefill, memory + other.memory};
  }
};

// Which program a block runs, and as which of its workers. The two are spread evenly: neighbouring blocks tend to share
// a GPC, and one that is all decode gets too little of memory's bandwidth.
struct Post {
  bool is_prefill;
  int worker;

  static RAPT_HOST_DEVICE Post of(uint32_t block, uint32_t blocks, uint32_t prefill_workers) {
    const uint32_t prefill_before = block * prefill_workers / blocks;
    const bool is_prefill = (block + 1) * prefill_workers >= (prefill_before + 1) * blocks;
    return {is_prefill, static_cast<int>(is_prefill ? prefill_before : block - prefill_before)};
  }
};

struct Mix {
  Tiling prefill;  // both as if they had all the workers
  Tiling decode;
  int group;
  int memory_per_key;  // for all KV heads
  int sms;

  RAPT_HOST_DEVICE bool is_decode(const Request& request) const {
    return event_of_request(request.q_count, group) == Event::kDecode;
  }

  RAPT_HOST_DEVICE MixLoad load_of(const Request& request) const {
    const int64_t as_prefill = cost_of_request(prefill, request);
    const int64_t keys = request.q_count > 0 ? keys_of_any(request, 0, request.q_count).size() : 0;
    const int64_t memory = keys * memory_per_key;
    if (!is_decode(request)) return {as_prefill, greater(as_prefill, memory), 0, 0, memory};
    return {0, 0, cost_of_request(decode, request), as_prefill, memory};
  }

  // The others decode, in whole teams. If there are no others, these take every request.
  RAPT_HOST_DEVICE int prefill_workers(const MixLoad& load) const {
    if (load.prefill == 0) return 0;
    const int all = prefill.workers();
    const auto workers = static_cast<float>(all);
    const auto prefill_clocks = static_cast<float>(load.prefill);
    const float decode_clocks = static_cast<float>(load.decode) * static_cast<float>(decode.team);
    // Where the SMs are the limit, both end together. Where memory is, it takes most SMs to keep it busy to the end, so
    // prefill gets only enough to end a little earlier.
    const float memory_time = static_cast<float>(load.memory) / static_cast<float>(sms);
    const float even = workers * prefill_clocks / (prefill_clocks + decode_clocks);
    const float enough = static_cast<float>(load.prefill_under_load) / fmaxf(0.9F * memory_time, 1);
    // Nor does decode get more than would have it done in half that time.
    const float others = fmaxf(workers - even, fminf(workers - enough, 2 * decode_clocks / fmaxf(memory_time, 1)));
    const float teams = rintf(others / static_cast<float>(decode.team));
    const int own = all - clamped(static_cast<int>(teams), 1, decode.parts - 1) * decode.team;
    const float side_by_side =
        fmaxf(prefill_clocks / static_cast<float>(own), decode_clocks / static_cast<float>(all - own));
    const float prefill_alone = (prefill_clocks + static_cast<float>(load.decode_as_prefill)) / workers;
    return own == all - decode.team && prefill_alone <= side_by_side ? all : own;
  }
};

}  // namespace rapt::core
