#!/usr/bin/env bash
# Runs tests/sanitized.py under each of compute-sanitizer's tools, side by side. Needs a GPU.
cd "$(dirname "$0")/.." || exit
# API errors are left out: cuda.bindings asks the driver for entry points that it may lack.
# synccheck underestimates the barriers of kernels that set them up by thread.
# Each tensor gets an allocation of its own, so that an overrun leaves it.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1

jobs=()
for tool in ${TOOLS:-memcheck racecheck synccheck}; do
  (
    set -o pipefail
    compute-sanitizer --tool "$tool" --error-exitcode 1 --print-limit 5 --report-api-errors no \
      --num-cuda-barriers 2048 --kernel-name-exclude kns=at6native \
      "${PYTHON:-python3}" -m tests.sanitized "$@" 2>&1 |
      sed "s/^/$tool: /"
  ) &
  jobs+=($!)
done

status=0
for job in "${jobs[@]}"; do wait "$job" || status=1; done
exit $status
