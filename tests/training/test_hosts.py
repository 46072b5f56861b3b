"""Real processes, joined on loopback."""

import signal

import numpy as np
import pytest
from processes import finish, last_step, start, start_hosts, wait_for, without_times
from support import BOTH_LOSSES, STEP, config_for, logged

import syntaxjax
from syntaxjax.training.checkpoints import RESUME, WEIGHTS, resumable_step, saved_steps

pytestmark = pytest.mark.slow

EXACT = ("dev_targets", "tokens_seen", "uas")
CLOSE = ("loss", "gradient_norm", "dev_cross_entropy", "cka")


def assert_agree(run, expected):
    for key in EXACT:
        assert logged(run, key) == logged(expected, key)
    for key in CLOSE:
        np.testing.assert_allclose(logged(run, key), logged(expected, key), rtol=5e-5)


@pytest.fixture(scope="module")
def settings(dataset):
    return BOTH_LOSSES | {"data.path": dataset, "model.dropout": 0.1, "train.steps": 6}


@pytest.mark.parametrize(
    ("config", "alone", "mesh"),
    [
        (
            "mlm:tiny",
            {"probes.names": "uas,cka", "probes.every": 1, "probes.limit": 4},
            {"mesh.fsdp": 2, "mesh.tensor": 2},
        ),
        ("causal:tiny", {"train.accumulate": 2}, {"checkpoint.minutes": 1e-9}),
        ("step:tiny", STEP | {"step.alternate": "denoise"}, {"mesh.fsdp": 4}),
    ],
    ids=["mlm", "causal", "t5"],
)
def test_two_processes_log_what_one_does(dataset, settings, tmp_path, config, alone, mesh):
    alone = alone | ({"data.path": dataset} if config == "step:tiny" else settings)
    hosts = start_hosts([tmp_path / "two"] * 2, alone | mesh, config=config)
    syntaxjax.train(config_for(dataset, alone, config), tmp_path / "one")
    finish(*hosts)
    assert_agree(tmp_path / "two", tmp_path / "one")
    if "checkpoint.minutes" in mesh:  # both hosts saved each step, and kept no weights of it
        assert saved_steps(tmp_path / "two" / RESUME) == [5, 6]
        assert saved_steps(tmp_path / "two" / WEIGHTS) == [0, 6]


def test_a_job_survives_a_signal_a_killed_worker_and_a_change_of_hosts(dataset, settings, tmp_path):
    steps, run = 200, tmp_path / "run"
    settings = settings | {"train.steps": steps, "checkpoint.every": 25, "eval.every": 100}
    # A rate at which rounding differences between meshes do not grow.
    settings |= {"optimizer.learning_rate": 1e-4}

    hosts = start_hosts([run] * 2, settings | {"mesh.fsdp": 4})
    wait_for(lambda: last_step(run) >= 3, *hosts)
    hosts[1].send_signal(signal.SIGTERM)
    finish(*hosts, status=130)
    stopped = resumable_step(run)
    assert stopped == last_step(run) < 100

    hosts = start_hosts([run] * 2, settings | {"mesh.tensor": 2})
    wait_for(lambda: resumable_step(run) > stopped, *hosts)
    hosts[1].kill()
    finish(*hosts, status=None)
    assert hosts[0].returncode != 0
    killed = resumable_step(run)
    assert killed < steps - 50

    hosts = start_hosts([run] * 2, settings)
    wait_for(lambda: resumable_step(run) > killed, *hosts)
    hosts[0].send_signal(signal.SIGINT)
    finish(*hosts, status=130)

    alone = start(run, settings)
    syntaxjax.train(config_for(dataset, settings), tmp_path / "whole")
    finish(alone)
    assert [r["step"] for r in without_times(run)] == [
        r["step"] for r in without_times(tmp_path / "whole")
    ]
    assert_agree(run, tmp_path / "whole")


def test_hosts_that_do_not_share_the_folder_all_say_so(settings, tmp_path):
    for message in finish(*start_hosts([tmp_path / "a", tmp_path / "b"], settings), status=1):
        assert "shared file system" in message and "Traceback" not in message


def test_hosts_with_different_settings_all_say_so(settings, tmp_path):
    hosts = start_hosts([tmp_path] * 2, [settings, settings | {"seed": 1}])
    for message in finish(*hosts, status=1):
        assert "differ in their config" in message
