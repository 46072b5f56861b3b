"""`study --stack`: which runs go together, what a failure costs, and who starts JAX."""

import contextlib
import json
import os
import re
import subprocess
import sys
from concurrent import futures
from types import SimpleNamespace

import numpy as np
import pytest
from support import SMALL, command, config_for, logged, write

import syntaxjax
from syntaxjax.cli.flags import command_flags
from syntaxjax.config.catalogue import Catalogue
from syntaxjax.pretraining import train_stacked
from syntaxjax.runs import stacking
from syntaxjax.studies import job, parents, stacks, workers
from syntaxjax.training import checkpoints
from syntaxjax.training.memory import is_out_of_memory
from syntaxjax.training.trainer import Trainer

ARMS = ("near", "far")
# The probe stops its own process in the middle of a run, once.
DESIGN = """
import os, pathlib, signal
import numpy as np
import syntaxjax

class Pull(syntaxjax.WeightedLoss):
    name = "pull"
    towards: float = syntaxjax.field(0.0, "It reaches the step in an array.")

    def reads(self):
        return syntaxjax.Reads(hidden=[0])

    def terms(self, params, seen):
        gaps = seen.hidden[0] - np.linspace(0, self.towards, 16, dtype="float32")
        return syntaxjax.LossTerm((gaps**2).sum(), gaps.size)

class Stop(syntaxjax.Probe):
    name = "stop"

    def measure(self, model):
        mark = pathlib.Path(os.environ.get("STOP_ONCE", "absent"))
        if model.step == 1 and mark.exists():
            mark.unlink()
            os.kill(os.getpid(), signal.SIGTERM)
        return {}

def get_study():
    shared = {"pull.weight": 1.0, "model.layers": 1, "probes.names": "stop", "probes.every": 1}
    arms = {"near": {"pull.towards": 1.0}, "far": {"pull.towards": 5.0}}
    return {"components": [Pull, Stop], "overrides": shared, "arms": arms, "limit": 1}
"""
# It records whether this process has started JAX by the time that its workers have ended.
PARENT = """
import json, sys
import syntaxjax
from jax._src import xla_bridge

result = syntaxjax.study(**json.loads(sys.argv[1]))
print(json.dumps([result["finished"], result["failed"], xla_bridge.backends_are_initialized()]))
"""


@pytest.fixture
def attempts(monkeypatch):
    """The runs that each attempt would train. Stacks of five or more run out of memory."""
    made = []

    def train_stacked(configs, folders):
        made.append([f"{folder.parent.name} {folder.name[5:]}" for folder in folders])
        if len(folders) > 4:
            raise RuntimeError("RESOURCE_EXHAUSTED: out of memory")
        return [None] * len(folders)

    def attempt(self, is_trained=False):
        made.extend([] if is_trained else [[f"{self.trial.arm} {self.trial.seed}"]])

    monkeypatch.setattr(stacks, "train_stacked", train_stacked)

    def has_finished(trial):
        return any(f"{trial.arm} {trial.seed}" in attempted for attempted in made)

    monkeypatch.setattr(job.Job, "attempt", attempt)
    monkeypatch.setattr(parents, "has_finished", has_finished)
    return made


class LastFirst:
    """A Dask client with one worker up, which does the newest of its waiting parts first."""

    def __init__(self, monkeypatch, planned_workers):
        self.cluster, self.parts = SimpleNamespace(plan=range(planned_workers)), []
        self._waiting, wait_for = [], workers._wait_for

        def work_and_wait(parts):
            while self._waiting:
                future, function, arguments = self._waiting.pop()
                future.set_result(function(*arguments))
            return wait_for(parts)

        monkeypatch.setattr(workers, "_wait_for", work_and_wait)

    def nthreads(self):
        return {"first": 1}

    def get_executor(self, pure):
        return SimpleNamespace(submit=self._submit, shutdown=lambda wait: None)

    def _submit(self, function, *arguments):
        future = futures.Future()
        if callable(arguments[0]):  # a question
            future.set_result(function(*arguments))
        else:
            self.parts.append(len(arguments[0]))
            self._waiting.append((future, function, arguments))
        return future


def planned(dataset, folder, arms, **options):
    design = {"arms": arms, "overrides": SMALL | {"data.path": dataset}, "seeds": [0, 1]}
    return syntaxjax.study(design, folder, **{"shard": "0/1", **options})


def test_alike_arms_go_together_and_a_branch_waits_for_its_parent(dataset, tmp_path, attempts):
    on = {"attention_penalty.weight": 0.1}
    arms = {
        "plain": {},
        "on": on,
        "branch": {"train.branch_from": f"{tmp_path}/plain/seed_{{seed}}/checkpoints/2"},
        "control": on | {"data.false_syntax": "wrong", "optimizer.learning_rate": 0.1},
        "released": on | {"attention_penalty.release_step": 2},
    }
    planned(dataset, tmp_path, arms, stack=3)
    assert attempts == [
        ["plain 0", "plain 1"],
        ["on 0", "on 1", "control 0"],
        ["control 1"],
        ["released 0", "released 1"],
        ["branch 0", "branch 1"],
    ]


def test_a_branch_whose_parent_is_left_out_is_refused_at_once(dataset, tmp_path, attempts):
    branch = {"train.branch_from": "{study}/parent/seed_{seed}/checkpoints/2"}
    arms = {"plain": {}, "parent": {"attention_penalty.weight": 0.1}, "branch": branch}
    design = {"arms": arms, "overrides": SMALL | {"data.path": dataset}}
    with pytest.raises(syntaxjax.UserError, match="Add parent to --arms"):
        syntaxjax.study(design, tmp_path, arms=["plain", "branch"])
    assert attempts == []


def test_workers_get_a_run_only_after_its_parent(dataset, tmp_path, attempts, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to("study")
    arms = {
        "child": {"model.pretrained": "link/plain/seed_{seed}"},
        "plain": {},
        "grandchild": {"train.branch_from": "study/child/seed_{seed}/checkpoints/2"},
        "circle": {"train.branch_from": "study/circle/seed_{seed}"},
    }
    result = planned(dataset, "study", arms, seeds=[0], scheduler=LastFirst(monkeypatch, 2))
    assert attempts == [["plain 0"], ["child 0"], ["grandchild 0"]]
    assert [failure["run"] for failure in result["failed"]] == ["circle, seed 0"]


def test_a_shard_refuses_a_half_trained_parent_but_for_its_saved_steps(dataset, tmp_path, attempts):
    study = tmp_path / "study"
    parent = study / "plain" / "seed_0"
    arms = {
        "plain": {},
        "last": {"model.pretrained": parent},
        "saved": {"model.pretrained": parent / "checkpoints" / "2"},
        "later": {"model.pretrained": parent / "checkpoints" / "3"},
        "stateless": {"train.branch_from": parent / "checkpoints" / "2"},
    }
    planned(dataset, study, arms, seeds=[0], shard="5/6")  # this has no runs
    (parent / "checkpoints" / "2").mkdir(parents=True)
    results = [planned(dataset, study, arms, seeds=[0], shard=f"{n}/5") for n in range(1, 5)]
    assert attempts == [["saved 0"]]
    errors = [failure["error"] for result in results for failure in result["failed"]]
    assert len(errors) == 3 and all("plain, seed 0, which has not finished" in e for e in errors)
    assert planned(dataset, study, arms, seeds=[0])["failed"] == []


@pytest.mark.parametrize(
    ("fit", "queued", "parts"), [(1, 1, [1] * 6), (4, 1, [4, 2]), (4, 3, [2] * 3)]
)
def test_a_cluster_gets_one_stack_in_a_task_and_a_task_for_each_planned_worker(
    dataset, tmp_path, attempts, monkeypatch, fit, queued, parts
):
    monkeypatch.setattr(workers.Workers, "platform", lambda self: "gpu")
    monkeypatch.setattr(stacks, "runs_that_fit", lambda config, waiting: min(fit, waiting))
    client = LastFirst(monkeypatch, queued)
    planned(dataset, tmp_path, {"plain": {}}, seeds=range(6), scheduler=client)
    assert client.parts == parts


@pytest.mark.parametrize(
    ("rows", "decays", "expected"),
    [
        (8, [0, 0, 0.5], ["2 stacked", "alone on 4"]),
        (6, [0, 0.5], ["alone on 1"] * 2),  # the batch does not divide
        (512, [0, 0, 0.5, 0.5], ["alone on 4"] * 4),
        (512, [0] * 5, ["4 stacked", "alone on 4"]),
    ],
)
def test_runs_that_turn_out_to_differ_still_use_all_chips(
    dataset, tmp_path, monkeypatch, rows, decays, expected
):
    def fit_stack(trainings, devices):
        seen.append(f"{len(trainings)} stacked")
        return [None] * len(trainings)

    def opened_run(setup, workdir, probe):
        return contextlib.nullcontext((SimpleNamespace(path=workdir), setup))

    seen = []
    for name, stand_in in {
        "opened_run": opened_run,
        "stack_id": lambda setup: setup.config.optimizer.weight_decay,
        "fit_stack": fit_stack,
        "fit_alone": lambda setup: seen.append(f"alone on {setup.trainer.mesh.size}"),
        "warn_of_poor_loss": lambda *arguments: None,
    }.items():
        monkeypatch.setattr(stacking, name, stand_in)
    keys = {"train.devices": 4, "data.batch_size": rows}
    configs = [config_for(dataset, keys | {"optimizer.weight_decay": decay}) for decay in decays]
    errors = train_stacked(configs, [tmp_path / str(n) for n in range(len(decays))])
    assert not any(errors) and seen == expected


def test_a_lack_of_memory_is_the_stacks_and_no_runs_or_checkpoints(
    masked, dataset, tmp_path, monkeypatch
):
    def run_out(*arguments):
        raise ValueError("RESOURCE_EXHAUSTED: Error allocating device buffer")

    monkeypatch.setattr(Trainer, "initial_state", run_out)
    monkeypatch.setattr(stacking, "stack_id", lambda training: "alike")
    monkeypatch.setattr("syntaxjax.runs.train.held_out_loss", lambda *arguments: None)
    monkeypatch.setattr(checkpoints.ocp, "load_checkpointables", run_out)
    for attempt in (
        lambda: train_stacked([config_for(dataset)] * 2, [tmp_path / "a", tmp_path / "b"]),
        lambda: syntaxjax.load_model(masked.name),
    ):
        with pytest.raises(ValueError, match="RESOURCE_EXHAUSTED") as raised:
            attempt()
        assert is_out_of_memory(raised.value) and "damaged" not in str(raised.value)
    full_disk = "RESOURCE_EXHAUSTED: Failed writing: No space left on device [os_error_code='28']"
    assert not is_out_of_memory(ValueError(full_disk))


@pytest.mark.parametrize(("platform", "sizes"), [("cpu", [1] * 7), ("gpu", [6, 3, 3, 1])])
def test_the_default_follows_the_device_and_a_stack_too_large_is_halved(
    dataset, tmp_path, attempts, monkeypatch, platform, sizes
):
    monkeypatch.setattr(workers.Workers, "platform", lambda self: platform)
    monkeypatch.setattr(stacks, "runs_that_fit", lambda config, waiting: 6)
    planned(dataset, tmp_path, {"plain": {}}, seeds=range(7))
    assert list(map(len, attempts)) == sizes


@pytest.mark.parametrize("stack", [0, -2, 2.5, "2", True])
def test_a_bad_size_is_refused_before_anything_is_written(dataset, tmp_path, stack):
    with pytest.raises(syntaxjax.UserError, match="whole number of runs"):
        planned(dataset, tmp_path / "study", {"plain": {}}, stack=stack)
    assert not (tmp_path / "study").exists()


@pytest.mark.slow
def test_a_users_stack_resumes_in_workers_whose_parent_never_starts_jax(
    dataset, tmp_path, capsys, monkeypatch, caplog
):
    monkeypatch.setattr(job, "measure_run", lambda *arguments: None)
    design, keys = write(tmp_path / "design.py", DESIGN), SMALL | {"data.path": str(dataset)}
    options = {"design": str(design), "overrides": keys, "seeds": [0], "shard": "0/1"}
    flags = [f"--design={design}", "--seeds=0", "--shard=0/1", "--stack=2"]
    flags += [f"--config.{key}={value}" for key, value in keys.items()]
    assert command(capsys, "study", *flags, f"--out={tmp_path / 'stacked'}")["finished"] == 2

    monkeypatch.setenv("STOP_ONCE", str(write(tmp_path / "stop", "")))
    caplog.set_level("INFO", "syntaxjax")
    with pytest.raises(KeyboardInterrupt):
        syntaxjax.study(out=tmp_path / "stopped", stack=2, **options)
    assert "Training 2 runs in one program, on 1 device(s)." in caplog.messages

    # A worker would take longer over a study's probes than all the rest of this test takes.
    quick = "[setattr(p, 'in_every_study', False) for p in Catalogue().all(syntaxjax.Probe)]"
    start = f"import syntaxjax\nfrom syntaxjax.config.catalogue import Catalogue\n{quick}\n"
    write(tmp_path / "site" / "sitecustomize.py", start)
    options |= {"out": str(tmp_path / "stopped"), "parallel": 2, "stack": 2}
    said = subprocess.check_output(
        [sys.executable, "-c", PARENT, json.dumps(options)],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
    )
    assert json.loads(said) == [2, [], False]
    near, far = ([tmp_path / f / arm / "seed_0" for f in ("stacked", "stopped")] for arm in ARMS)
    for stacked, stopped in (near, far):
        assert logged(stopped) == pytest.approx(logged(stacked), rel=1e-5)
    # Each arm has its own array t. Untrained states h are nearly unrelated to it, so the mean of
    # (h - t)^2 is about that of h^2 + t^2.
    gap = logged(far[0], "pull")[0] - logged(near[0], "pull")[0]
    assert gap == pytest.approx((5**2 - 1) * np.mean(np.linspace(0, 1, 16) ** 2), rel=0.05)


def test_a_study_advises_no_flag_that_it_lacks(
    masked, dataset, synthetic, tmp_path, monkeypatch, caplog
):
    """The text has no trees, and a pretrained model's counts are unknown."""
    for probe in Catalogue().all(syntaxjax.Probe):
        monkeypatch.setattr(probe, "in_every_study", probe.name in ("uas", "frequency_bias"))
    text = write(tmp_path / "text.txt", "".join(f"The {n} dogs sleep.\n\n" for n in range(200)))
    syntaxjax.prepare(text, tmp_path / "data", tokenizer=dataset, workers=1)
    caplog.clear()
    arms = {"continued": {"model.pretrained": masked.name}}
    planned(tmp_path / "data", tmp_path / "study", arms, seeds=[0], pairs=synthetic.pairs)
    assert "uas" in caplog.text and "frequency_bias" in caplog.text
    without_commands = re.sub(r"`[a-z]+ [^`]*`", "", caplog.text)
    assert set(re.findall(r"--(\w+)", without_commands)) <= command_flags(syntaxjax.study).keys()
