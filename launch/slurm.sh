#!/bin/bash
# Trains on one node, and resumes after the time limit. Its arguments are `syntaxjax train`'s:
#
#     sbatch --gpus=4 launch/slurm.sh --config=mlm:small --config.data.path=DATASET --workdir=RUN
#
# With --dry-run first, it prints the command and does nothing.

#SBATCH --job-name=syntaxjax
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180

set -u

if [[ ${1:-} == --dry-run ]]; then
    shift
    printf '%q ' syntaxjax train "$@"
    echo
    exit
fi

syntaxjax train "$@" &
trainer=$!
trap 'kill -TERM "$trainer"; wait "$trainer" || scontrol requeue "$SLURM_JOB_ID"; exit' USR1
wait "$trainer"
