#!/bin/sh
# compile_kernel.sh FINISH_KERNEL COMMAND...
# Runs a command that compiles a kernel, and then the program of finish_kernel.cc on its object. Fails if ptxas reports a
# spill for sm_90a or has a remark numbered C75xx. Those say that it serialised wgmma or ignored setmaxnreg, which can
# halve the speed, and no -Werror covers them.
finish=$1
shift
log=$("$@" 2>&1) || { printf '%s\n' "$log"; exit 1; }
printf '%s\n' "$log" | awk '
  /Compiling entry function/ { tuned = /sm_90a/ }
  /\(C75/ || (tuned && /bytes spill stores/ && !/ 0 bytes spill stores/) { exit 1 }' || { printf '%s\n' "$log"; exit 1; }
printf '%s\n' "$log" | grep -vE '^ptxas info|bytes stack frame|^$'

for argument; do
  [ "$previous" = -o ] && object=$argument
  previous=$argument
done
exec "$finish" "$object"
