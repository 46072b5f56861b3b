#!/bin/bash
# Runs on a training machine, from the top of a copy of the repository. The other scripts call it.
#
#     worker.sh [--dry-run] install EXTRA | start JOB | start-alone JOB | status | logs [-f] | stop
#
# JOB is what follows `syntaxjax`; flags alone mean `train`. `start-alone` makes this host of a TPU
# pod a TPU of its own. `status` prints "running", "stopped", "exit CODE", or "idle" if no job ended
# by itself. `logs` prints the end of the log, and then the job's result.

set -euo pipefail
cd "$(dirname "$0")/.."
state=$PWD/.launch

if [[ ${1:-} == --dry-run ]]; then
    shift
    printf '%q ' "$0" "$@"
    echo
    exit
fi

# The job holds this lock, so it ends with the job and with a reboot.
is_running() { ! flock --nonblock "$state/lock" true; }

# Otherwise the TPU's runtime waits for all the hosts of its pod.
use_own_chips() {
    local devices=${SYNTAXJAX_DEVICE_FOLDER:-/dev} chips bounds
    # A chip is /dev/accelN up to v4, and /dev/vfio/N from v5 on.
    chips=$({ compgen -G "$devices/accel[0-9]*" || compgen -G "$devices/vfio/[0-9]*" || true; } | wc -l)
    case $((chips)) in
    1) bounds=1,1,1 ;;
    2) bounds=1,2,1 ;;
    4) bounds=2,2,1 ;;
    8) bounds=2,4,1 ;;
    *)
        echo "$(hostname) has $chips TPU chips in $devices, and a TPU's host has 1, 2, 4 or 8." >&2
        exit 2
        ;;
    esac
    TPU_VISIBLE_CHIPS=$(seq -s , 0 $((chips - 1)))
    export TPU_VISIBLE_CHIPS TPU_PROCESS_BOUNDS=1,1,1 TPU_CHIPS_PER_PROCESS_BOUNDS=$bounds
    export TPU_PROCESS_PORT=8476 TPU_PROCESS_ADDRESSES=localhost:8476 CLOUD_TPU_TASK_ID=0
}

mkdir -p "$state"
command=${1:-}
shift || true
case $command in
install)
    # uv fetches a Python that is new enough, which Ubuntu 22.04's is not.
    [[ -x $state/uv/bin/uv ]] || python3 -m pip install --quiet --target "$state/uv" uv
    [[ -d $state/venv ]] || "$state/uv/bin/uv" venv --quiet --python 3.12 "$state/venv"
    "$state/uv/bin/uv" pip install --quiet --python "$state/venv/bin/python" \
        --reinstall-package syntaxjax ".${1:+[$1]}"
    ;;
start | start-alone)
    [[ ${1:--} != -* ]] || set -- train "$@"
    job=$(printf '%q ' "$@" | sed 's|--shard=[0-9]*/[0-9]* $||') # a study's report is the same job
    if is_running; then
        echo "$(hostname) is already running: syntaxjax $(cat "$state/job")" >&2
        [[ $job == "$(cat "$state/job")" ]] # another job is not this one's success
        exit
    fi
    [[ $command == start ]] || use_own_chips
    rm -f "$state/exit" "$state/pid" "$state/stopped"
    exec 9>"$state/lock"
    flock --wait 10 9
    echo "$job" >"$state/job"
    # shellcheck disable=SC2016  # for the detached shell to expand
    setsid bash -c '"$0/venv/bin/syntaxjax" "$@" & echo $! >"$0/pid"; wait $!; echo $? >"$0/exit"' \
        "$state" "$@" </dev/null >"$state/result" 2>>"$state/log" &
    ;;
status)
    if is_running; then
        echo running
    elif [[ -e $state/stopped ]]; then
        echo stopped
    elif [[ -s $state/exit ]]; then
        echo "exit $(cat "$state/exit")"
    else
        echo idle
    fi
    ;;
logs)
    touch "$state/log" "$state/result" # a job may run on the first worker alone
    tail -n 30 "$state/log"
    cat "$state/result"
    (($# == 0)) || tail -q -n 0 "$@" "$state/log" "$state/result"
    ;;
stop)
    touch "$state/stopped"
    # SIGTERM saves first. A trainer that has lost its peers may never get that far.
    for signal in TERM KILL; do
        if is_running; then
            kill -s $signal "$(cat "$state/pid")" || true
            flock --wait "${SYNTAXJAX_STOP_SECONDS:-120}" "$state/lock" true || true
        fi
    done
    ;;
*)
    sed -n '2,/^$/s/^# \{0,1\}//p' "$0" >&2
    exit 2
    ;;
esac
