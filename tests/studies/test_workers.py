"""A study in several processes of this machine."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import OWN_DESIGN, SMALL, logged, write

import syntaxjax
from syntaxjax.config.catalogue import Catalogue, reference_of
from syntaxjax.config.pickling import pickle_components
from syntaxjax.config.source_hash import source_hash
from syntaxjax.studies.device_slots import divide

# Each run notes where it is, takes a while, and then fails, which spares the test its training.
NOTING_DESIGN = """
import os, time
import syntaxjax

class Notes(syntaxjax.WeightedLoss):
    name = "notes"

    def terms(self, params, seen):
        with open(os.environ["NOTES"], "a") as file:
            print(os.getpid(), *sorted(os.sched_getaffinity(0)), file=file)
        time.sleep(2)
        raise syntaxjax.UserError("Noted.")

def get_study():
    return {"components": [Notes], "arms": {"notes": {"notes.weight": 1.0}}}
"""


def test_each_process_gets_its_own_cores_and_accelerator(monkeypatch):
    assert [slot.cores for slot in divide(2, [1, 3, 4, 6, 7], "cpu", 1)] == [[1, 3], [4, 6]]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    gpus, tpus = (divide(2, [0, 1, 2], platform, 2) for platform in ("gpu", "tpu"))
    assert [slot.environment["CUDA_VISIBLE_DEVICES"] for slot in gpus] == ["5", "2"]
    assert [slot.environment["TPU_VISIBLE_CHIPS"] for slot in tpus] == ["0", "1"]
    for platform, lacking in (
        ("cpu", "4 cores, and there are 3"),
        ("gpu", "4 GPUs, and there are 2"),
    ):
        with pytest.raises(syntaxjax.UserError, match=lacking):
            divide(4, [0, 1, 2], platform, 2)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins a process to cores")
def test_a_process_that_grows_is_replaced_on_its_cores_and_loses_no_run(
    dataset, tmp_path, monkeypatch, recwarn, caplog
):
    monkeypatch.setenv("LOKY_MAX_MEMORY_LEAK_SIZE", "-1e12")  # so any process is too large
    monkeypatch.setenv("NOTES", str(tmp_path / "notes.txt"))
    design = str(write(tmp_path / "design.py", NOTING_DESIGN))
    overrides = SMALL | {"data.path": dataset}
    result = syntaxjax.study(
        design, tmp_path / "study", overrides=overrides, seeds=[0, 1, 2, 3, 4], parallel=2
    )

    assert result["failed"] == [{"run": f"notes, seed {n}", "error": "Noted."} for n in range(5)]
    assert "notes, seed 4 failed: Noted." in caplog.text
    notes = [line.split() for line in (tmp_path / "notes.txt").read_text().splitlines()]
    assert len({process for process, *_ in notes}) > 2
    first, second = {frozenset(cores) for _, *cores in notes}
    assert first.isdisjoint(second)
    assert [str(warning.message) for warning in recwarn if "leak" in str(warning.message)] == []


def test_pickled_components_need_none_of_the_users_files(tmp_path):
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
    (loss,) = Catalogue(file).of_user(syntaxjax.Loss)
    pickled = pickle_components(file)
    shutil.rmtree(tmp_path / "code")
    script = (
        "import sys, syntaxjax\n"
        "from syntaxjax.config import catalogue, pickling, source_hash\n"
        "with pickling.unpickled_components(sys.stdin.buffer.read()):\n"
        "    (loss,) = catalogue.Catalogue(sys.argv[1]).of_user(syntaxjax.Loss)\n"
        "    print(loss().describe(), catalogue.reference_of(loss), source_hash.source_hash(loss))"
    )
    said = subprocess.check_output([sys.executable, "-c", script, file], input=pickled)
    assert said.decode().split() == ["0.75", reference_of(loss), source_hash(loss)]


@pytest.mark.slow
def test_two_processes_give_the_figures_of_one_and_survive_a_death(dataset, tmp_path):
    design = str(write(tmp_path / "design.py", OWN_DESIGN))
    options = {"overrides": SMALL | {"data.path": dataset}, "seeds": [0], "shard": "0/1"}
    result = syntaxjax.study(design, tmp_path / "two", parallel=2, **options)
    assert [failure["run"] for failure in result["failed"]] == ["dies, seed 0"]
    assert "Its worker ended" in result["failed"][0]["error"]

    arms = ["plain", "shrink"]
    syntaxjax.study(design, tmp_path / "one", arms=arms, **options)
    for arm in arms:
        runs = (tmp_path / name / arm / "seed_0" for name in ("one", "two"))
        np.testing.assert_allclose(*map(logged, runs), rtol=1e-5)
    assert syntaxjax.study(design, tmp_path / "two", arms=arms, **options)["failed"] == []
