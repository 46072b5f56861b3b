"""Kills, full disks, damage and divergence lose nothing."""

import errno
import random
import resource
import shutil
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from processes import finish, last_step, start, wait_for, without_times
from support import config_for, write

import syntaxjax
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.storage.folders import exclusive
from syntaxjax.training import checkpoints, compiled, logs

SETTINGS = {"train.steps": 6, "checkpoint.every": 2, "model.dropout": 0.1}


@pytest.fixture(scope="module")
def whole(dataset, tmp_path_factory):
    return syntaxjax.train(config_for(dataset, SETTINGS), tmp_path_factory.mktemp("whole"))


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole.run.path, tmp_path / "run")


def assert_ends_as(whole, dataset, run):
    model = syntaxjax.train(config_for(dataset, SETTINGS), run)
    assert without_times(run) == without_times(whole.run.path)
    assert model.run.steps == whole.run.steps
    jax.tree.map(np.testing.assert_array_equal, syntaxjax.load_model(run).params, whole.params)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 4
    file.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, lambda file: file.write_bytes(b"")])
def test_a_damaged_newest_checkpoint_is_named_and_can_be_passed_over(whole, dataset, run, damage):
    newest = run / "resume" / "6"
    damage(max(contents(newest), key=lambda file: file.stat().st_size))
    before = contents(run)
    with pytest.raises(syntaxjax.UserError, match=r"resume/6 cannot be read.*move it away"):
        syntaxjax.train(config_for(dataset, SETTINGS), run)
    assert contents(run) == before
    newest.rename(run.parent / "damaged")
    assert_ends_as(whole, dataset, run)


@pytest.mark.slow
def test_reads_that_a_damaged_checkpoint_cuts_short_print_no_traceback(dataset, run):
    max(contents(run / "resume" / "6"), key=lambda file: file.stat().st_size).write_bytes(b"")
    (message,) = finish(start(run, SETTINGS | {"data.path": dataset}), status=1)
    assert "cannot be read" in message and "Traceback" not in message


def test_weights_that_differ_from_their_checksum_are_refused(run):
    shutil.rmtree(run / "checkpoints/6/params")
    shutil.copytree(run / "checkpoints/4/params", run / "checkpoints/6/params")
    with pytest.raises(syntaxjax.UserError, match="checksum is wrong"):
        syntaxjax.load_model(run)


def test_a_kill_between_the_two_saves_leaves_no_hole(whole, dataset, run):
    shutil.rmtree(run / "checkpoints" / "6")
    assert_ends_as(whole, dataset, run)


def test_a_kill_during_the_first_write_does_not_block_the_folder(whole, dataset, tmp_path):
    write(tmp_path / "run.json.partial", '{"form')
    assert_ends_as(whole, dataset, tmp_path)


def test_a_log_line_torn_by_a_full_disk_is_written_again(whole, dataset, tmp_path, monkeypatch):
    def append(path, record, really=logs.append_record):
        if record["step"] == 4:
            write(path, path.read_text() + '{"step": 4, "lo')
            raise OSError(errno.ENOSPC, "No space left on device")
        really(path, record)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(logs, "append_record", append)
        syntaxjax.train(config_for(dataset, SETTINGS), tmp_path)
    assert_ends_as(whole, dataset, tmp_path)


@pytest.mark.slow
def test_a_checkpoint_that_cannot_be_written_stops_the_run_with_a_message(
    whole, dataset, run, monkeypatch
):
    shutil.rmtree(run / "resume" / "6")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # the limit would leave cut-off bytecode
    limited = start(run, SETTINGS | {"data.path": dataset})
    resource.prlimit(limited.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
    (message,) = finish(limited, status=1)
    assert "could not be saved" in message and "Traceback" not in message
    assert_ends_as(whole, dataset, run)


def test_a_second_run_in_the_folder_is_refused(dataset, run):
    before = contents(run)
    with exclusive(run), pytest.raises(syntaxjax.UserError, match="Another process"):
        syntaxjax.train(config_for(dataset, SETTINGS | {"train.steps": 8}), run)
    assert contents(run) == before


def test_another_model_or_dataset_is_refused(dataset, synthetic, run, tmp_path):
    syntaxjax.prepare(synthetic.dev, tmp_path / "other", tokenizer=dataset)
    before = contents(run)
    changes = {"model.layers": 3, "data.path": Dataset(tmp_path / "other").path}
    for (key, value), message in zip(changes.items(), ("layers=2", "another dataset"), strict=True):
        with pytest.raises(syntaxjax.UserError, match=message):
            syntaxjax.train(config_for(dataset, SETTINGS | {key: value}), run)
    assert contents(run) == before


def test_a_loss_that_is_not_finite_stops_the_run_and_is_never_saved(dataset, tmp_path):
    def diverging(params, batch, outputs, step):
        size = outputs.final.mean() * jax.numpy.where(step == 3, np.nan, 0)
        return {"size": syntaxjax.LossTerm(size, None)}

    with pytest.raises(syntaxjax.UserError, match="loss is nan at step 4"):
        syntaxjax.train(config_for(dataset, SETTINGS), tmp_path, extra_loss=diverging)
    model = syntaxjax.load_model(tmp_path)
    assert model.step == checkpoints.resumable_step(tmp_path) == 2
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model.params))


@pytest.mark.slow
def test_kills_at_random_moments_leave_the_log_of_an_unbroken_run(dataset, tmp_path, monkeypatch):
    # With a checkpoint every other step, most of the time goes on saving.
    settings = SETTINGS | {"data.path": dataset, "train.steps": 36, "eval.every": 3}
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "compiled"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    finish(start(tmp_path / "whole", settings))
    run, generator = tmp_path / "killed", random.Random(0)
    moments = [lambda: (run / "run.json").exists()]
    moments += [lambda n=n: last_step(run) >= n for n in range(0, 30, 6)]
    for moment in moments:
        process = start(run, settings)
        wait_for(moment, process)
        time.sleep(generator.uniform(0, 0.3))
        process.kill()
        finish(process, status=-9)
    finish(start(run, settings))
    assert without_times(run) == without_times(tmp_path / "whole")
    for step in range(0, 37, 2):
        ours, unbroken = (
            syntaxjax.load_model(folder / "checkpoints" / str(step))
            for folder in (run, tmp_path / "whole")
        )
        jax.tree.map(np.testing.assert_array_equal, ours.params, unbroken.params)


def test_checkpoints_leave_no_threads_behind(dataset, tmp_path):
    """Each would hold three open files, and a long run would reach the limit on those."""
    syntaxjax.train(config_for(dataset, {"train.steps": 1}), tmp_path / "first")
    before = threading.active_count()
    config = config_for(dataset, {"train.steps": 6, "checkpoint.every": 1})
    syntaxjax.train(config, tmp_path / "second")
    assert threading.active_count() <= before + 2  # a progress bar's monitor may start late


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="Linux alone limits mappings")
def test_programs_are_forgotten_only_when_there_are_many(monkeypatch):
    traces = []
    double = jax.jit(lambda x: traces.append(x) or 2 * x)
    for most, expected in ((10**9, 1), (10**9, 1), (1, 2)):
        monkeypatch.setattr(compiled, "_MOST_MAPPINGS", most)
        compiled.make_room_for_programs()
        double(1.0)
        assert len(traces) == expected
