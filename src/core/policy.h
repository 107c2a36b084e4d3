// The caller's say in how a batch is divided.
#pragma once

namespace rapt::core {

struct Policy {
  int max_workers = 0;  // SMs or threads; 0 for all
  bool is_batch_invariant = false;

  int workers_of(int available) const { return 0 < max_workers && max_workers < available ? max_workers : available; }
};

}  // namespace rapt::core
