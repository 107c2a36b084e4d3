#!/usr/bin/env bash
# tests/sanitize.sh [TOOL...]
# Runs test_sanitized.py under compute-sanitizer's tools, side by side, and fails if any but racecheck finds something.
# It builds nothing: PYTHON must be able to import rapt. Each tool's whole output goes to a file in LOGS.
set -uo pipefail
cd "$(dirname "$0")/.."

(($#)) || set -- memcheck initcheck synccheck racecheck
logs=${LOGS:-build/sanitize}
mkdir -p "$logs"
# Torch's cache would hide the ends of tensors, and hand out memory that was already written.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1 OMP_NUM_THREADS=2

sanitize() {
  # Rapt checks every CUDA call itself, and torch makes some that are expected to fail.
  local options=(--tool "$1" --report-api-errors no --show-backtrace device --print-limit 1000)
  # Racecheck reports every buffer that one lane hands over for its warp. See docs/testing.md.
  [[ $1 == racecheck ]] || options+=(--error-exitcode 1)
  # Initcheck must see every kernel, or what torch has written would count as uninitialised.
  [[ $1 == initcheck ]] || options+=(--kernel-name kns=rapt)
  [[ $1 == memcheck ]] && options+=(--padding 1024)
  # Their own estimate can fall short, since one instruction sets up a whole ring of barriers.
  [[ $1 == synccheck || $1 == racecheck ]] && options+=(--num-cuda-barriers 1024)
  compute-sanitizer "${options[@]}" "${PYTHON:-python3}" -m pytest tests/test_sanitized.py -m sanitized \
    --verbose --capture=no --tb=short --color=no -p no:cacheprovider >"$logs/$1.log" 2>&1 &&
    grep -q '[0-9] passed' "$logs/$1.log" # a run that skips everything finds nothing
}

declare -A jobs
for tool; do
  sanitize "$tool" &
  jobs[$tool]=$!
done

status=0
for tool; do
  if wait "${jobs[$tool]}"; then verdict=passed; else verdict=FAILED status=1; fi
  echo "$tool: $verdict ($logs/$tool.log)"
  tail -n 2 "$logs/$tool.log" | sed 's/^/  /'
done
exit $status
