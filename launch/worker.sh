#!/bin/bash
# Runs on a training machine, from the top of a copy of the repository. The other scripts call it.
#
#     worker.sh [--dry-run] install EXTRA | start TRAIN_ARGUMENT... | status | logs [-f] | stop
#
# `status` prints "running", "stopped", "exit CODE", or "idle" if training never ended by itself.

set -euo pipefail
cd "$(dirname "$0")/.."
state=$PWD/.launch

if [[ ${1:-} == --dry-run ]]; then
    shift
    printf '%q ' "$0" "$@"
    echo
    exit
fi

# The trainer holds this lock, so it ends with the trainer and with a reboot.
is_running() { ! flock --nonblock "$state/lock" true; }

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
start)
    if is_running; then
        echo "Training is already running on $(hostname)." >&2
        exit
    fi
    rm -f "$state/exit" "$state/pid" "$state/stopped"
    exec 9>"$state/lock"
    flock 9
    # shellcheck disable=SC2016  # for the detached shell to expand
    setsid bash -c '"$0/venv/bin/syntaxjax" train "$@" & echo $! >"$0/pid"; wait $!; echo $? >"$0/exit"' \
        "$state" "$@" </dev/null >>"$state/log" 2>&1 &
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
    tail -n 30 "$@" "$state/log"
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
