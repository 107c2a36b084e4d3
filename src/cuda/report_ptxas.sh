#!/bin/sh
# Runs a command that compiles a kernel, and prints the size of its code: in a model all that a call executes comes from
# DRAM. Fails if ptxas reports a spill for sm_90a or has a remark numbered C75xx. Those say that it serialised wgmma or
# ignored setmaxnreg, which can halve the speed, and no -Werror covers them.
log=$("$@" 2>&1) || { printf '%s\n' "$log"; exit 1; }
printf '%s\n' "$log" | awk '
  /Compiling entry function/ { tuned = /sm_90a/ }
  /\(C75/ || (tuned && /bytes spill stores/ && !/ 0 bytes spill stores/) { exit 1 }' || { printf '%s\n' "$log"; exit 1; }
printf '%s\n' "$log" | grep -vE '^ptxas info|bytes stack frame|^$'

for argument; do
  [ "$previous" = -o ] && object=$argument
  previous=$argument
done
[ -n "$object" ] || exit 0
# The object embeds an ELF file for each GPU, whose number is in its flags: from ABI version 8 on, in their second byte.
byte() { od -An -tu1 -j"$1" -N1 "$object.cubin"; }
for offset in $(LC_ALL=C grep -obUaP '\x7fELF' "$object" | cut -d: -f1 | tail -n +2); do
  tail -c +$((offset + 1)) "$object" >"$object.cubin"
  size -A "$object.cubin" | awk -v name="$(basename "$object" .cu.o)" -v gpu="$(byte $((48 + ($(byte 8) >= 8))))" '
    /^\.text/ { printf "code size: %s for sm_%d, %d KB\n", name, gpu, ($2 + 512) / 1024 }'
done
rm -f "$object.cubin"
