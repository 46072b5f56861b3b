#!/bin/bash
# Runs a command of syntaxjax under Slurm, and resumes it after the time limit if it can resume:
#
#     sbatch --gpus=4 launch/slurm.sh train --config=mlm:small --config.data.path=DATASET --workdir=RUN
#
# Flags alone mean `train`, which on several nodes needs one task for each GPU: --nodes=2
# --ntasks-per-node=4 --gpus-per-node=4. Several nodes share a study's runs, and each do `check`.
# Any other command runs on the first.
# A job is requeued until it has been restarted SYNTAXJAX_RESTARTS times (20), pre-emptions included.
# With --dry-run first, it prints the command and does nothing.

#SBATCH --job-name=syntaxjax
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180

set -u

dry_run=''
if [[ ${1:-} == --dry-run ]]; then
    dry_run=yes
    shift
fi
[[ ${1:--} != -* ]] || set -- train "$@"

case $1 in
train | study | finetune | prepare | track | demo) resumes=yes ;;
*) resumes='' ;; # it would start from the beginning, and meet the same limit
esac
restarts=${SLURM_RESTART_COUNT:-0} most_restarts=${SYNTAXJAX_RESTARTS:-20}

tasks=${SLURM_NTASKS:-1} nodes=${SLURM_JOB_NUM_NODES:-1} cpus=${SLURM_CPUS_PER_TASK:-1}
# From Slurm 22.05 to 23.02, srun does not inherit the job's --cpus-per-task.
on_each_task=(srun "--cpus-per-task=$cpus")
on_each_node=(srun "--ntasks=$nodes" --ntasks-per-node=1 --kill-on-bad-exit=0
    "--cpus-per-task=$((cpus * (tasks > nodes ? tasks / nodes : 1)))")

ask_to_save() {
    if [[ $1 == srun ]]; then
        scancel --signal=TERM "$SLURM_JOB_ID" # srun itself would kill its tasks outright
    else
        kill -TERM "$process"
    fi
}

# Returns the command's status. If a signal has stopped the command, it ends the job.
run() {
    local program=$1 process status signal=''
    if [[ $dry_run ]]; then
        printf '%q ' "$@"
        echo
        return
    fi
    "$@" &
    process=$!
    # USR1 comes before the time limit. TERM is a pre-emption, which Slurm requeues, or `scancel`.
    trap '[[ $resumes ]] && signal=USR1 && ask_to_save "$program"' USR1
    trap 'signal=TERM; ask_to_save "$program"' TERM
    # A signal interrupts `wait`, and the job must not end while the command is saving.
    while kill -0 "$process" 2>/dev/null; do wait "$process"; done
    wait "$process"
    status=$?
    if [[ $signal == USR1 ]] && [[ $status != 0 || $is_last == no ]]; then
        if ((restarts >= most_restarts)); then
            echo "Giving up after $restarts restarts. Submit the job again to resume." >&2
            exit 1
        fi
        scontrol requeue "$SLURM_JOB_ID"
        exit
    fi
    [[ $signal ]] && exit $status
    return $status
}

is_last=yes
if [[ $1 == train ]] && ((tasks > 1)); then
    run "${on_each_task[@]}" syntaxjax train --detect_cluster "${@:2}"
elif [[ $1 == check ]] && ((nodes > 1)); then
    run "${on_each_node[@]}" syntaxjax "$@"
else
    if [[ $1 == study && ! " $* " =~ \ --(shard|scheduler)[=\ ] ]] && ((nodes > 1)); then
        # The call below then tries any failed run again, and writes the report.
        # shellcheck disable=SC2016  # for each task's shell to expand
        is_last=no run "${on_each_node[@]}" \
            bash -c 'exec syntaxjax "$@" "--shard=$SLURM_PROCID/$SLURM_NTASKS"' shard "$@"
    fi
    run syntaxjax "$@"
fi
