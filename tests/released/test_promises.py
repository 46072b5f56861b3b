"""What release 0.1 offered must keep working. It wrote the JSON files here: never rewrite them."""

import json
from pathlib import Path

import numpy as np
import pytest
from released import surface
from support import logged

import syntaxjax
from syntaxjax.studies.design import load_design

HERE = Path(__file__).parent


def released(name):
    return json.loads((HERE / f"{name}.json").read_text())


def shipped_and_copied(name, folder="configs"):
    """A shipped config's name, and the same config in a user's copy of its file."""
    file, variant = name.split(":")
    return name, f"{HERE / folder / file}.py:{variant}"


def assert_keeps_its_values(config, changed):
    expected = released("defaults") | changed
    values = surface.config_values(config)
    assert {key: values[key] for key in expected} == expected


@pytest.mark.parametrize(("name", "before"), released("functions").items())
def test_a_function_takes_its_arguments_and_new_ones_are_optional(name, before):
    now = surface.arguments(name)
    positional = [each for each in before if each[1] != "KEYWORD_ONLY"]
    assert now[: len(positional)] == positional
    assert [each for each in before if each not in now] == []
    assert [each for each in now if each not in before and each[2] == "required"] == []


def test_a_command_takes_its_flags_and_new_ones_are_optional():
    before, now = released("flags"), surface.flags()
    assert {flag: now.get(flag) for flag in before} == before
    commands = {flag.rpartition(" ")[0] for flag in before}
    added = [flag for flag in now.keys() - before.keys() if flag.rpartition(" ")[0] in commands]
    assert [flag for flag in added if now[flag][2]] == []


@pytest.mark.parametrize(("name", "changed"), released("configs").items())
def test_a_config_keeps_its_values(name, changed):
    for source in shipped_and_copied(name):
        assert_keeps_its_values(syntaxjax.load_config(source), changed)


@pytest.mark.parametrize(("name", "before"), released("designs").items())
def test_a_design_keeps_its_arms(name, before):
    for source in shipped_and_copied(name, "configs/studies"):
        design = load_design(source)
        assert (list(design.seeds), design.limit) == (before["seeds"], before["limit"])
        assert (design.finetune, list(design.arms)) == (before["finetune"], list(before["arms"]))
        for arm, changed in before["arms"].items():
            assert_keeps_its_values(design.config_of(arm, 0), changed)


_QUICK = ("causal:base", "sudden_drops:multistage", "smoothing:paced_high", "step:base")


@pytest.mark.parametrize(
    "name",
    [
        name if name in _QUICK else pytest.param(name, marks=pytest.mark.slow)
        for name in released("configs")
    ],
)
def test_a_config_trains_to_the_same_losses_at_a_small_size(name, tmp_path):
    losses = released("losses")
    keys = losses["smaller"] | {"data.path": HERE.parent / "stored" / "v1" / "dataset"}
    keys |= losses["smaller_step"] if name.startswith("step") else {}
    syntaxjax.train(syntaxjax.load_config(name, keys), tmp_path)
    for key, expected in losses[name].items():
        np.testing.assert_allclose(logged(tmp_path, key), expected, rtol=2e-5, err_msg=key)
