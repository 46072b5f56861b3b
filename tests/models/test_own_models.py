"""A family and an objective that are written outside the package: those of the manual."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from support import BOTH_LOSSES, SENTENCES, command, config_for, logged, write

import syntaxjax
from syntaxjax.inference.batches import stack
from syntaxjax.models.networks import bind, network_class
from syntaxjax.runs.run import Run

PAGE = (Path(__file__).parents[2] / "docs" / "own_idea.md").read_text()
FAMILY, OBJECTIVE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[2:]
LEARNING = {"train.steps": 40, "optimizer.learning_rate": 1e-2}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write(tmp_path_factory.mktemp("code") / "mine.py", FAMILY + OBJECTIVE)


@pytest.fixture(scope="module")
def rotary(dataset, file, tmp_path_factory):
    keys = LEARNING | BOTH_LOSSES | {"components": file, "model.family": "rotary"}
    keys |= {"model.heads": 4, "rotary.key_value_heads": 2}
    return syntaxjax.train(config_for(dataset, keys), tmp_path_factory.mktemp("rotary"))


def test_a_family_trains_and_is_scored(rotary, file, synthetic, capsys):
    losses = logged(rotary.run.path, "dev_cross_entropy")
    assert losses[-1] < losses[0] - 1
    assert rotary.params["body"]["blocks"][0]["key"]["kernel"].shape == (16, 8)
    flags = "--model", rotary.run.path, "--components", file, "--data", synthetic[2]
    assert command(capsys, "eval", "pairs", *flags)["scoring"] == "causal"
    with pytest.raises(syntaxjax.UserError, match="No transformers class"):
        syntaxjax.export(rotary, rotary.run.path.with_name("exported"))


def test_opening_a_run_does_not_execute_the_file_that_it_names(rotary):
    arguments = ["-m", "syntaxjax", "eval", "weight_norm", "--model", rotary.run.path]
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 1 and "--components" in done.stderr.splitlines()[-1]


def test_a_run_is_not_scored_with_other_code(rotary, tmp_path):
    edited = write(tmp_path / "mine.py", FAMILY.replace("Family):\n", "Family):\n    x = 1\n"))
    with pytest.raises(syntaxjax.UserError, match="rotary has changed"):
        syntaxjax.load_model(rotary.run.path, components=edited)

    # Only release 0.1 recorded no more than the first part of a hash.
    assert not rotary.run.has_code("a", "a+b")
    record = json.loads((rotary.run.path / "run.json").read_text())
    record["versions"]["syntaxjax"] = "0.1.0"
    write(tmp_path / "run.json", json.dumps(record))
    assert Run.open(tmp_path).has_code("a", "a+b")


def test_an_objective_trains_is_scored_and_exports(dataset, file, tmp_path):
    keys = LEARNING | {"components": file, "objective": "gaps", "gaps.period": 3}
    model = syntaxjax.train(config_for(dataset, keys), tmp_path / "run")
    losses = logged(tmp_path / "run", "dev_cross_entropy")
    assert losses[-1] < losses[0] - 1
    # Its questions are those of a masked model, which is what the export opens as.
    (exported,) = syntaxjax.export(tmp_path / "run", tmp_path / "model")
    scores = [syntaxjax.score_sentences(each, SENTENCES) for each in (model, exported)]
    np.testing.assert_allclose(*scores, rtol=1e-5)


def test_each_row_is_causal_by_its_own_flag(rotary):
    network, tokens = bind(rotary.architecture, rotary.params), np.arange(300, 308)
    rows = stack([{"tokens": tokens, "causal": flag} for flag in (True, False)], 2, 8)
    mixed = jax.jit(lambda: network.body(rows).final)()
    for row, flag in enumerate((True, False)):
        alone = jax.jit(lambda flag=flag: network.body(rows | {"causal": flag}).final)()
        np.testing.assert_allclose(mixed[row], alone[row], atol=1e-5)
    assert not np.allclose(mixed[0], mixed[1], atol=1e-2)


@pytest.mark.parametrize("positions", ["rotary", "relative"])
def test_chosen_positions_and_packing_keep_the_output(rotary, positions):
    architecture = rotary.architecture.replace(positions=positions)
    params = network_class(architecture).initial_params(architecture, jax.random.key(0))
    body = bind(architecture, jax.tree.map(lambda x: 8 * x, params)).body
    alone = stack([{"tokens": np.arange(300, 306), "causal": False}], 1, 6)
    packed = {"tokens": np.arange(296, 306)[None], "causal": False}
    packed |= {"positions": np.r_[0:4, 0:6][None], "segments": np.repeat([[1, 2]], [4, 6], 1)}
    chosen = jax.jit(lambda: body(packed, at=np.array([[9, 5]])).final)()
    np.testing.assert_allclose(chosen, jax.jit(lambda: body(alone).final)()[:, [5, 1]], atol=1e-4)
