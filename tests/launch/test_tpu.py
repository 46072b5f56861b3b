"""The launch scripts, against stand-ins for the cloud, the installer and the trainer."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from processes import finish, wait_for
from support import write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers run Linux")

HERE = Path(__file__).parent
TRAINING = ["--workdir", "gs://b/my run", '--config.x=it\'s "$HOME" `id`; a\nb', "", "((1,2),)"]
TPU = ["--name", "mine", "--zone=z", "--project", "p"]

# Records its arguments, and ends with the status that appears in FAKE_CLOUD/end.
TRAINER = """echo "$TPU_CHIPS_PER_PROCESS_BOUNDS $TPU_VISIBLE_CHIPS" > "$FAKE_CLOUD/chips"
echo "${HOME##*/} $TPU_PROCESS_BOUNDS $*" >> "$FAKE_CLOUD/jobs"
printf '%s\\0' "$@" > "$FAKE_CLOUD/starting $$"
mv "$FAKE_CLOUD/starting $$" "$FAKE_CLOUD/started $$"
trap 'echo saved; exit 130' TERM
for _ in {1..2400}; do
    [[ -s $FAKE_CLOUD/end ]] && exit "$(cat "$FAKE_CLOUD/end")"; sleep 0.05
done"""
UV = """last=${@: -1}
[[ $1 == venv ]] && mkdir -p "$last/bin" && cp "$FAKE_CLOUD/bin/trainer" "$last/bin/syntaxjax"
[[ $1 == venv ]] || { test -f pyproject.toml && echo "$last" > "$FAKE_CLOUD/installed"; }"""
PIP = 'mkdir -p "${@: -2:1}/bin" && cp "$FAKE_CLOUD/bin/uv" "${@: -2:1}/bin"'


class Cloud:
    def __init__(self, folder):
        self.folder, self.checkout = folder, folder / "my checkout"
        self.environment = {"SYNTAXJAX_DEVICE_FOLDER": str(folder / "dev")}
        for chip in range(4):
            write(folder / "dev" / f"accel{chip}", "")
        shutil.copytree(HERE.parents[1] / "launch", self.checkout / "launch")
        write(self.checkout / "pyproject.toml", "")
        subprocess.run(["git", "init", "--quiet", self.checkout], check=True)
        fake = shlex.join([sys.executable, "-S", str(HERE / "fake_gcloud.py")])
        programs = {name: f'exec {fake} {name} "$@"' for name in ("gcloud", "ssh", "scp")}
        programs["ssh-add"] = 'cat "$FAKE_CLOUD/agent"'
        for file in ("agent", ".ssh/google_compute_engine.pub"):
            write(folder / file, "ssh-rsa AAAA me@here\n")
        for name, script in (programs | {"trainer": TRAINER, "uv": UV, "python3": PIP}).items():
            write(folder / "bin" / name, f"#!/bin/bash\n{script}\n").chmod(0o755)

    def launch(self, *arguments, script="tpu.sh"):
        environment = {"PATH": f"{self.folder}/bin:{os.environ['PATH']}", "HOME": str(self.folder)}
        environment |= {"FAKE_CLOUD": str(self.folder), "SYNTAXJAX_POLL_SECONDS": "0.1"}
        environment |= self.environment
        command = [self.checkout / "launch" / script, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=environment, text=True, **pipes)

    def output(self, *arguments, **options):
        process = self.launch(*arguments, **options)
        printed, errors = process.communicate(timeout=120)
        assert process.returncode == 0, errors
        return printed

    @property
    def started(self):
        """The arguments of each trainer so far, by its process id."""
        files = self.folder.glob("started *")
        return {int(f.name.split()[1]): f.read_text().split("\0")[:-1] for f in files}

    @property
    def jobs(self):
        """Each as its worker, any bounds of its TPU, and its arguments."""
        return [line.split() for line in (self.folder / "jobs").read_text().splitlines()]

    def calls(self, verb):
        lines = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [flags for command, flags in lines if command.endswith(verb)]


@pytest.fixture
def cloud(tmp_path):
    yield Cloud(tmp_path)
    write(tmp_path / "end", "0")


@pytest.mark.parametrize("queued", [[], ["--queued"]], ids=str)
def test_a_spot_run_is_carried_through_a_preemption(cloud, queued):
    write(cloud.folder / "fail create", "")  # no capacity at first
    flags = ["--type=v5litepod-16", "--spot", "--delete", *queued]
    run = cloud.launch("run", *TPU, *flags, "--", *TRAINING)
    wait_for(lambda: len(cloud.started) == 2, run)
    write(cloud.folder / "fail list", "")  # a passing fault is no reason to delete
    wait_for(lambda: not (cloud.folder / "fail list").exists(), run)
    asked = len(cloud.calls("list"))
    wait_for(lambda: len(cloud.calls("list")) > asked, run)
    assert not cloud.calls("delete")

    write(cloud.folder / "state", "PREEMPTED").replace(cloud.folder / "node" / "state")
    for trainer in cloud.started:
        os.kill(trainer, signal.SIGKILL)
    wait_for(lambda: len(cloud.started) == 4, run)
    write(cloud.folder / "end", "0")
    finish(run)
    assert list(cloud.started.values()) == [["train", "--detect_cluster", *TRAINING]] * 4
    assert [flags["spot"] for flags in cloud.calls("create")] == [True] * 3
    assert all(flags["autocheckpoint_enabled"] for flags in cloud.calls("create"))
    assert len(cloud.calls("delete")) == 2 and not (cloud.folder / "node").exists()
    assert (cloud.folder / "installed").read_text() == ".[tpu]\n"


def test_a_crashed_worker_restarts_the_job_and_stop_ends_it(cloud):
    run = cloud.launch("run", *TPU, "--type=v4-16", "--", *TRAINING)
    wait_for(lambda: len(cloud.started) == 2, run)
    os.kill(min(cloud.started), signal.SIGKILL)
    wait_for(lambda: len(cloud.started) == 4, run)
    cloud.output("stop", *TPU)
    assert "delete --name mine --zone z --project p" in finish(run, status=1)[0]
    assert len(cloud.started) == 4 and len(cloud.calls("create")) == 1
    assert not cloud.calls("delete")


def test_a_deleted_tpu_is_not_made_again(cloud):
    run = cloud.launch("run", *TPU, "--type=v4-16", "--queued", "--", *TRAINING)
    wait_for(lambda: len(cloud.started) == 2, run)
    cloud.output("delete", *TPU)
    assert "has been deleted" in finish(run, status=1)[0]
    assert [flags["force"] for flags in cloud.calls("delete")] == [True]
    assert "There is no mine" in finish(cloud.launch("delete", *TPU), status=2)[0]


def test_a_tpu_that_holds_the_run_is_never_deleted(cloud):
    cloud.output("create", *TPU, "--type=v4-8")
    write(cloud.folder / "node" / "state", "PREEMPTED")
    run = cloud.launch("run", *TPU, "--type=v4-8", "--", "--workdir=runs/a")
    assert "left as it is" in finish(run, status=1)[0] and not cloud.calls("delete")


def test_a_job_that_keeps_crashing_is_given_up(cloud):
    write(cloud.folder / "end", "134")
    run = cloud.launch("run", *TPU, "--type=v6e-8", "--restarts=1", "--", *TRAINING)
    assert "Giving up after 2" in finish(run, status=1)[0]


STUDY = ["study", "--design=smoothing:paper", "--out", "gs://b/study"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "status", "expected"),
    [
        (STUDY, 0, [["w0", "--shard=0/2"], ["w1", "--shard=1/2"], ["w0"]]),
        (STUDY, 1, [["w0", "--shard=0/2"], ["w1", "--shard=1/2"], ["w0"]]),
        ([*STUDY, "--shard", "3/8"], 0, [["w0"]]),
        (["check"], 1, [["w0"], ["w1"]]),
        (["eval", "pairs", "--model=gs://b/run"], 0, [["w0"]]),
    ],
    ids=["study", "study with failed runs", "shard", "failed check", "eval"],
)
def test_the_hosts_of_a_pod_do_other_commands_on_their_own_chips(cloud, job, status, expected):
    write(cloud.folder / "end", str(status))
    finish(cloud.launch("run", *TPU, "--type=v5litepod-16", "--delete", "--", *job), status=status)
    wanted = [[worker, "1,1,1", *job, *more] for worker, *more in expected]
    assert sorted(cloud.jobs[:2]) + cloud.jobs[2:] == wanted
    assert not (cloud.folder / "node").exists()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["vfio/vfio", *(f"vfio/{n}" for n in range(8))], "2,4,1 0,1,2,3,4,5,6,7"),
        (["vfio/vfio", "vfio/0"], "1,1,1 0"),
        ([f"accel{n}" for n in range(4)], "2,2,1 0,1,2,3"),
        (["vfio/vfio"], None),
    ],
)
def test_a_host_that_works_alone_gets_the_chips_that_it_has(cloud, files, expected):
    shutil.rmtree(cloud.folder / "dev")
    for file in files:
        write(cloud.folder / "dev" / file, "")
    write(cloud.folder / "end", "0")
    cloud.output("install", script="worker.sh")
    start = cloud.launch("start-alone", "check", script="worker.sh")
    printed = finish(start, status=0 if expected else 2)[0]
    if expected:
        wait_for(lambda: cloud.started)
        assert (cloud.folder / "chips").read_text().strip() == expected
    else:
        assert "has 0 TPU chips" in printed


def test_a_study_is_shared_only_by_hosts_that_see_its_folder(cloud):
    for worker in ("w0", "w1"):
        (cloud.folder / "node" / worker).mkdir(parents=True)
    write(cloud.folder / "end", "0")
    arguments = ["run", "--hosts=w0,w1", "--extra=cuda", "--", "study"]
    assert "do not share" in finish(cloud.launch(*arguments, "--out=a b/c"), status=2)[0]
    out = f"--out={cloud.folder}/study"
    cloud.output(*arguments, out)
    assert len(cloud.jobs) == 3 and cloud.jobs[-1] == ["w0", "study", out]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "delete"),
    [
        ("always fail ssh", []),
        ("always fail ssh", ["--delete"]),
        ("always fail list", ["--delete"]),
        ("node/state", ["--delete"]),
    ],
    ids=str,
)
def test_a_tpu_that_stays_out_of_reach_is_deleted_or_named(cloud, fault, delete):
    run = cloud.launch("run", *TPU, "--type=v4-8", "--patience=2", *delete, "--", *TRAINING)
    wait_for(lambda: len(cloud.started) == 2, run)
    write(cloud.folder / "fault", "REPAIRING").replace(cloud.folder / fault)
    printed, is_left = finish(run, status=1)[0], (cloud.folder / "node").exists()
    assert "Giving up" in printed
    assert ("is charged for" in printed) == is_left == (not delete or "list" in fault)


def test_a_call_that_never_returns_is_ended(cloud):
    cloud.environment["SYNTAXJAX_ANSWER_SECONDS"] = "1"
    write(cloud.folder / "hang list", "")
    run = cloud.launch("run", *TPU, "--type=v4-8", "--patience=0", "--", *TRAINING)
    assert "gcloud does not answer" in finish(run, status=1)[0]


@pytest.mark.parametrize(("fault", "flags"), [("full", ["--queued"]), ("always fail create", [])])
def test_the_wait_for_capacity_ends_and_leaves_no_request(cloud, fault, flags):
    write(cloud.folder / fault, "")
    run = cloud.launch("run", *TPU, "--type=v4-8", "--wait=2", *flags, "--", *TRAINING)
    printed = finish(run, status=1)[0]
    assert "without a TPU" in printed and "is charged for" not in printed
    assert not (cloud.folder / "node").exists()


def test_machines_that_exist_are_told_of_each_other(cloud):
    for worker in ("w0", "w1"):
        (cloud.folder / "node" / worker).mkdir(parents=True)
    hosts = ["--hosts", "me@w0,w1", "--extra", "cuda"]
    cloud.output("install", *hosts)
    assert cloud.output("status", *hosts) == "idle\nidle\n"
    for _ in range(2):  # starting again changes nothing
        cloud.output("start", *hosts, "--", *TRAINING)
    wait_for(lambda: len(cloud.started) == 2)
    joined = ["train", "--coordinator=w0:12355", "--processes=2"]
    expected = [[*joined, f"--process_id={index}", *TRAINING] for index in range(2)]
    assert sorted(cloud.started.values()) == expected
    assert "already running" in finish(cloud.launch("start", *hosts, "--", "check"), status=1)[0]
    cloud.output("stop", *hosts)
    assert cloud.output("status", *hosts) == "stopped\nstopped\n"


def test_one_gpu_node_trains_detached(cloud):
    assert "start --workdir" in cloud.output("--dry-run", *TRAINING, script="gpu.sh")
    assert not (cloud.folder / "installed").exists()
    cloud.output(*TRAINING, script="gpu.sh")
    wait_for(lambda: cloud.started)
    assert list(cloud.started.values()) == [["train", *TRAINING]]
    assert (cloud.folder / "installed").read_text() == ".[cuda]\n"
    cloud.output("stop", script="worker.sh")
    assert cloud.output("logs", script="worker.sh") == "saved\n"


@pytest.mark.parametrize(
    ("kind", "runtime"),
    [
        ("v4-8", "tpu-ubuntu2204-base"),
        ("v5litepod-8", "v2-alpha-tpuv5-lite"),
        ("v5p-8", "v2-alpha-tpuv5"),
        ("v6e-8", "v2-alpha-tpuv6e"),
    ],
)
def test_a_dry_run_prints_each_command_and_runs_none(cloud, kind, runtime):
    printed = cloud.output("run", *TPU, "--type", kind, "--delete", "--dry-run", "--", *TRAINING)
    commands = list(map(shlex.split, printed.splitlines()))
    verbs = [command[command.index("tpu-vm") + 1] for command in commands]
    assert verbs == ["create", "scp", "ssh", "ssh", "delete"]
    assert f"--version={runtime}" in commands[0]
    assert not (cloud.folder / "calls").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", *TPU, "--type=v6e-8", "--spot", "--", "--workdir=runs/a"], "gs://"),
        (["run", *TPU, "--type=v6e-8", "--delete", "--", "--workdir=runs/a"], "gs://"),
        (["run", *TPU, "--type=v6e-8", "--delete", "--", "finetune", "--out", "a"], "gs://"),
        (["run", *TPU, "--type=v6e-16", "--", "study", "--out=a"], "gs://"),
        (["create", *TPU, "--type=v5e-8"], "v5litepod-8"),
        (["run", *TPU, "--config=mlm:tiny"], "go after --"),
        (["start", *TPU], "after --"),
        (["delete", "--hosts=a"], "yours to create"),
        (["status"], "--name and --zone"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_made(cloud, arguments, message):
    assert message in finish(cloud.launch(*arguments), status=2)[0]
    assert not (cloud.folder / "calls").exists()


@pytest.mark.parametrize("command", ["run", "create"])
def test_no_pod_is_made_until_its_key_is_in_the_agent(cloud, command):
    for missing, advice in (("agent", "ssh-add"), (".ssh/google_compute_engine.pub", "ssh-keygen")):
        (cloud.folder / missing).unlink()
        run = cloud.launch(command, *TPU, "--type=v6e-16", "--", *TRAINING)
        assert advice in finish(run, status=2)[0] and not (cloud.folder / "calls").exists()
    cloud.output("create", *TPU, "--type=v6e-8", "--no-grace")  # one host needs no agent
    assert "autocheckpoint_enabled" not in cloud.calls("create")[0]
