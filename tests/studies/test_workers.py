"""A study in several processes of this machine."""

import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from support import OWN_DESIGN, SMALL, logged, write

import syntaxjax
from syntaxjax.config import pickling
from syntaxjax.config.catalogue import Catalogue, reference_of
from syntaxjax.config.source_hash import source_hash
from syntaxjax.studies.workers import local
from syntaxjax.studies.workers.shares import Share, divide


def test_each_process_gets_its_own_cores_and_accelerator(monkeypatch):
    assert [share.cores for share in divide(2, [1, 3, 4, 6, 7], "cpu", 1)] == [[1, 3], [4, 6]]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    gpus, tpus = (divide(2, [0, 1, 2], platform, 2) for platform in ("gpu", "tpu"))
    assert [share.environment["CUDA_VISIBLE_DEVICES"] for share in gpus] == ["5", "2"]
    assert [share.environment["TPU_VISIBLE_CHIPS"] for share in tpus] == ["0", "1"]
    for platform, lacking in (
        ("cpu", "4 cores, and there are 3"),
        ("gpu", "4 GPUs, and there are 2"),
    ):
        with pytest.raises(syntaxjax.UserError, match=lacking):
            divide(4, [0, 1, 2], platform, 2)


@pytest.mark.slow
def test_a_worker_that_grows_is_replaced_on_its_share_without_a_warning(monkeypatch, recwarn):
    def errand(job, code):
        time.sleep(1.1)  # loky looks at a worker's memory once a second
        return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]

    monkeypatch.setattr(local, "do_errand", errand)
    monkeypatch.setattr(local, "errands_of", lambda jobs: [(job, b"") for job in jobs])
    monkeypatch.setattr(local, "follow", lambda errands: [each.result() for each in errands])
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0]
    always_too_large = {"LOKY_MAX_MEMORY_LEAK_SIZE": "-1e12"}
    share = Share(cores, always_too_large | {"CUDA_VISIBLE_DEVICES": "5"})

    processes, devices = zip(*local.on_this_machine([share], range(3)), strict=True)
    assert len(set(processes)) == 2
    assert set(devices) == {"5"}
    assert [str(each.message) for each in recwarn if "leak" in str(each.message)] == []


def test_a_parcel_needs_none_of_the_users_files(tmp_path):
    write(tmp_path / "code" / "beside_it.py", "def rate():\n    return 0.25\n")
    source = (
        "import syntaxjax, beside_it\n"
        "class Mine(syntaxjax.WeightedLoss):\n"
        "    name = 'mine'\n"
        "    size: int = syntaxjax.field(3, 'A key.')\n"
        "    def describe(self):\n"
        "        return self.size * beside_it.rate()\n"
    )
    file = write(tmp_path / "code" / "mine.py", source)
    (loss,) = Catalogue(file).own(syntaxjax.Loss)
    packed = pickling.pack(file)
    shutil.rmtree(tmp_path / "code")
    script = (
        "import sys, syntaxjax\n"
        "from syntaxjax.components import catalogue, parcel, source_hash\n"
        "with pickling.unpacked(sys.stdin.buffer.read()):\n"
        "    (loss,) = catalogue.Catalogue(sys.argv[1]).own(syntaxjax.Loss)\n"
        "    print(loss().describe(), catalogue.reference_of(loss), source_hash.source_hash(loss))"
    )
    said = subprocess.check_output([sys.executable, "-c", script, file], input=packed)
    assert said.decode().split() == ["0.75", reference_of(loss), source_hash(loss)]


@pytest.mark.slow
def test_two_processes_give_the_figures_of_one_and_survive_a_death(dataset, tmp_path):
    design = str(write(tmp_path / "design.py", OWN_DESIGN))
    options = {"overrides": SMALL | {"data.path": dataset}, "seeds": [0], "shard": "0/1"}
    result = syntaxjax.study(design, tmp_path / "two", parallel=2, **options)
    assert [each["run"] for each in result["failed"]] == ["dies, seed 0"]
    assert "Its worker ended" in result["failed"][0]["error"]

    arms = ["plain", "shrink"]
    syntaxjax.study(design, tmp_path / "one", arms=arms, **options)
    for arm in arms:
        runs = (tmp_path / name / arm / "seed_0" for name in ("one", "two"))
        np.testing.assert_allclose(*map(logged, runs), rtol=1e-5)
    assert syntaxjax.study(design, tmp_path / "two", arms=arms, **options)["failed"] == []
