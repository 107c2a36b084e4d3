#!/bin/sh
# Runs a compile command, and fails it if ptxas spills or has a remark numbered C75xx. Those say that it serialised
# wgmma or ignored setmaxnreg, which costs up to half the speed, and no -Werror covers them.
log=$("$@" 2>&1)
status=$?
[ -z "$log" ] || printf '%s\n' "$log"
[ $status -eq 0 ] || exit $status
! printf '%s\n' "$log" | grep -qE '\(C75|Registers are spilled'
