#!/bin/sh
# Runs a compile command, and fails it if ptxas reports a spill for sm_90a or has a remark numbered C75xx. Those say that
# it serialised wgmma or ignored setmaxnreg, which can halve the speed, and no -Werror covers them.
log=$("$@" 2>&1)
status=$?
if [ $status -eq 0 ]; then
  printf '%s\n' "$log" | awk '
    /Compiling entry function/ { tuned = /sm_90a/ }
    /\(C75/ || (tuned && /bytes spill stores/ && !/ 0 bytes spill stores/) { exit 1 }'
  status=$?
fi
if [ $status -eq 0 ]; then
  printf '%s\n' "$log" | grep -vE '^ptxas info|bytes stack frame|^$'
else
  printf '%s\n' "$log"
fi
exit $status
