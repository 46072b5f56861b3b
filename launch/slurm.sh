#!/bin/bash
# Trains under Slurm, and resumes after the time limit. Its arguments are `syntaxjax train`'s:
#
#     sbatch --gpus=4 launch/slurm.sh --config=mlm:small --config.data.path=DATASET --workdir=RUN
#
# Several nodes need one task for each GPU: --nodes=2 --ntasks-per-node=4 --gpus-per-node=4.
# With --dry-run first, it prints the command and does nothing.

#SBATCH --job-name=syntaxjax
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180

set -u

command=(syntaxjax train)
if ((${SLURM_NTASKS:-1} > 1)); then
    command=(srun syntaxjax train --detect_cluster)
fi

if [[ ${1:-} == --dry-run ]]; then
    shift
    printf '%q ' "${command[@]}" "$@"
    echo
    exit
fi

# A signal interrupts `wait`, and the job must not end while the trainer is saving.
wait_for_trainer() {
    while kill -0 "$trainer" 2>/dev/null; do wait "$trainer"; done
    wait "$trainer"
}

ask_to_save() {
    if [[ ${command[0]} == srun ]]; then
        scancel --signal=TERM "$SLURM_JOB_ID" # srun itself would kill its tasks outright
    else
        kill -TERM "$trainer"
    fi
}

# USR1 comes before the time limit. TERM is a pre-emption, which Slurm requeues, or `scancel`.
requeue=''
"${command[@]}" "$@" &
trainer=$!
trap 'requeue=yes; ask_to_save' USR1
trap 'requeue=""; ask_to_save' TERM
wait_for_trainer && exit
status=$?
[[ $requeue ]] || exit $status
scontrol requeue "$SLURM_JOB_ID"
