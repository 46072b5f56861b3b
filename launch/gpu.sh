#!/bin/bash
# Installs syntaxjax for CUDA, and runs a command on this machine's GPUs, detached from the terminal.
#
#     launch/gpu.sh [--dry-run] train --config=mlm:small --config.data.path=DATASET --workdir=RUN
#
# Paths are relative to the repository. `launch/worker.sh status`, `logs -f` and `stop` do the rest.

set -euo pipefail
worker=("$(dirname "$0")/worker.sh")
if [[ ${1:-} == --dry-run ]]; then
    worker+=("$1")
    shift
fi
if (($# == 0)); then
    sed -n '2,/^$/s/^# \{0,1\}//p' "$0" >&2
    exit 2
fi

"${worker[@]}" install cuda
"${worker[@]}" start "$@"
echo "Follow it with: ${worker[0]} logs -f" >&2
