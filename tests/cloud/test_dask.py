"""A study on a real Dask cluster, on loopback."""

import os
import signal
import threading
import time

import pytest
from processes import last_step
from support import OWN_DESIGN, SMALL, command, logged, write

import syntaxjax
from syntaxjax.studies import job

pytestmark = pytest.mark.isolated


def test_a_study_whose_worker_is_killed_ends_as_an_unbroken_one(dataset, tmp_path, capsys):
    from distributed import Client, LocalCluster

    design = write(tmp_path / "design.py", OWN_DESIGN)
    keys = SMALL | {"data.path": dataset, "train.steps": 400, "checkpoint.every": 100}
    flags = ["--design", design, "--arms=shrink", "--seeds=0", "--shard=0/1"]
    flags += [f"--config.{key}={value}" for key, value in keys.items()]
    run, killed_at = tmp_path / "broken" / "shrink" / "seed_0", []
    with (
        LocalCluster(
            n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        (worker,) = client.run(os.getpid).values()

        def kill_in_mid_run():
            while last_step(run) < 150:
                time.sleep(0.01)
            os.kill(worker, signal.SIGKILL)
            killed_at.append(last_step(run))

        threading.Thread(target=kill_in_mid_run, daemon=True).start()
        address = cluster.scheduler_address
        result = command(capsys, "study", *flags, "--out", run.parents[1], "--scheduler", address)
        assert (result["finished"], result["failed"]) == (1, []) and killed_at[0] < 400

        options = {"arms": ["shrink"], "seeds": [0], "shard": "0/1", "overrides": keys}
        syntaxjax.study(str(design), tmp_path / "whole", scheduler=client, **options)
    assert logged(run) == logged(tmp_path / "whole" / "shrink" / "seed_0")
    assert len(logged(run, "shrink")) == 400


def test_a_worker_stacks_its_runs_and_checks_a_stored_one(dataset, tmp_path, monkeypatch, caplog):
    from distributed import Client

    monkeypatch.setattr(job, "measure_run", lambda *arguments: None)
    caplog.set_level("INFO", "syntaxjax")
    design = str(write(tmp_path / "design.py", OWN_DESIGN))
    keys = SMALL | {"data.path": dataset, "model.layers": 1}
    options = {"arms": ["shrink"], "seeds": [0, 1], "shard": "0/1", "stack": 2}
    where = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with Client(processes=False, n_workers=1, **where) as client:
        first, changed = (
            syntaxjax.study(design, tmp_path / "out", scheduler=client, overrides=own, **options)
            for own in (keys, keys | {"optimizer.learning_rate": 0.5})
        )
    assert first["finished"] == 2 and "Training 2 runs in one program" in caplog.text
    assert "optimizer.learning_rate" in changed["failed"][0]["error"]


def test_a_scheduler_that_does_not_answer_is_named(dataset, tmp_path):
    import dask

    design = {"arms": {"a": {}}, "overrides": SMALL | {"data.path": dataset}}
    with (
        dask.config.set({"distributed.comm.timeouts.connect": 1}),
        pytest.raises(syntaxjax.UserError, match="No Dask scheduler answers"),
    ):
        syntaxjax.study(design, tmp_path, scheduler="tcp://127.0.0.1:9")
