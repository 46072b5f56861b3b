import os
import shlex
import subprocess
from pathlib import Path

import pytest
from support import write

SLURM = Path(__file__).parents[2] / "launch" / "slurm.sh"
ARGUMENTS = ["--workdir=my run", "--config.data.path=it's $HOME"]


def test_a_dry_run_quotes_its_arguments():
    printed = subprocess.check_output(["bash", SLURM, "--dry-run", *ARGUMENTS], text=True)
    assert shlex.split(printed) == ["syntaxjax", "train", *ARGUMENTS]


def test_the_time_limit_saves_and_then_requeues(tmp_path):
    trainer = """printf '%s\\n' "$@"; trap 'echo saved; exit 130' TERM
    sleep 0.5; kill -USR1 $PPID; for _ in {1..100}; do sleep 0.1; done"""
    for name, script in (("syntaxjax", trainer), ("scontrol", 'echo "$@"')):
        write(tmp_path / name, f"#!/bin/bash\n{script}\n").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    job = subprocess.run(
        ["bash", SLURM, *ARGUMENTS], env=environment, capture_output=True, text=True
    )
    assert job.stdout.splitlines() == ["train", *ARGUMENTS, "saved", "requeue 7"]


@pytest.mark.parametrize(
    ("command", "restarts", "printed", "status"),
    [
        ("finetune", 19, ["saved", "requeue 7"], 0),
        ("finetune", 20, ["saved"], 1),
        ("eval", 0, ["went on"], 3),
    ],
)
def test_only_a_command_that_resumes_is_requeued_and_not_for_ever(
    tmp_path, command, restarts, printed, status
):
    program = """trap 'echo saved; exit 130' TERM; sleep 0.5; kill -USR1 $PPID
    [[ $1 == eval ]] || for _ in {1..100}; do sleep 0.1; done; sleep 0.5; echo went on; exit 3"""
    for name, script in (("syntaxjax", program), ("scontrol", 'echo "$@"')):
        write(tmp_path / name, f"#!/bin/bash\n{script}\n").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    environment["SLURM_RESTART_COUNT"] = str(restarts)
    job = subprocess.run(["bash", SLURM, command], env=environment, capture_output=True, text=True)
    assert (job.stdout.splitlines(), job.returncode) == (printed, status)


def test_several_tasks_join_through_slurm_and_are_signalled_by_it(tmp_path):
    tasks = f"""echo $$ > {tmp_path}/pid; printf '%s\\n' "$@"; trap 'echo saved; exit 130' USR2
    sleep 0.5; kill -USR1 $PPID; for _ in {{1..100}}; do sleep 0.1; done"""
    cancel = f'echo "$@"; kill -USR2 $(cat {tmp_path}/pid)'
    for name, script in (("srun", tasks), ("scancel", cancel), ("scontrol", 'echo "$@"')):
        write(tmp_path / name, f"#!/bin/bash\n{script}\n").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    environment |= {"SLURM_NTASKS": "8", "SLURM_CPUS_PER_TASK": "6"}
    printed = subprocess.check_output(["bash", SLURM, *ARGUMENTS], env=environment, text=True)
    started = ["--cpus-per-task=6", "syntaxjax", "train", "--detect_cluster", *ARGUMENTS]
    assert printed.splitlines() == [*started, "--signal=TERM 7", "saved", "requeue 7"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("study", ["24 study --shard=0/2", "24 study --shard=1/2", "study"]),
        ("check", ["24 check", "24 check"]),
        ("report", ["report"]),
    ],
)
def test_several_nodes_share_a_study_and_each_do_a_check(tmp_path, command, expected):
    srun = """while [[ $1 == --* ]]; do flag=${1#--}; declare -x "${flag//-/_}"; shift; done
    for ((n = 0; n < ntasks; n++)); do SLURM_PROCID=$n SLURM_NTASKS=$ntasks "$@"; done"""
    for name, script in (("srun", srun), ("syntaxjax", 'echo $cpus_per_task "$@"')):
        write(tmp_path / name, f"#!/bin/bash\n{script}\n").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_NUM_NODES": "2"}
    environment |= {"SLURM_NTASKS": "8", "SLURM_CPUS_PER_TASK": "6"}
    printed = subprocess.check_output(["bash", SLURM, command], env=environment, text=True)
    assert printed.splitlines() == expected


def test_a_preempted_job_waits_for_the_trainer_to_save_and_does_not_requeue_itself(tmp_path):
    trainer = f"""trap 'trap "" TERM; sleep 1; touch {tmp_path}/saved; exit 130' TERM
    sleep 0.5; kill -TERM $PPID $$; for _ in {{1..100}}; do sleep 0.1; done"""
    for name, script in (("syntaxjax", trainer), ("scontrol", f"touch {tmp_path}/requeued")):
        write(tmp_path / name, f"#!/bin/bash\n{script}\n").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    status = subprocess.call(["bash", SLURM, *ARGUMENTS], env=environment)
    # Slurm kills whatever is left when the script has ended.
    assert (tmp_path / "saved").exists() and not (tmp_path / "requeued").exists()
    assert status == 130
