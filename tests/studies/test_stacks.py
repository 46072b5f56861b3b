"""`study --stack`: which runs go together, what a failure costs, and who starts JAX."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support import SMALL, command, logged, write

import syntaxjax
from syntaxjax.cli.flags import command_flags
from syntaxjax.config.catalogue import Catalogue
from syntaxjax.studies import job, stacks, workers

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
    monkeypatch.setattr(job.Job, "attempt", attempt)
    return made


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
        ["branch 0", "branch 1"],
        ["released 0", "released 1"],
    ]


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
