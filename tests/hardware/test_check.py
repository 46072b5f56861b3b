"""`syntaxjax check`, and the cache of compiled programs."""

import json
import os

import jax
import pytest
from processes import finish, start
from support import config_for

import syntaxjax
from syntaxjax.cli.main import main
from syntaxjax.config.catalogue import Catalogue
from syntaxjax.hardware import check
from syntaxjax.models import attention
from syntaxjax.runs.validation import validate


def test_every_familys_example_is_a_valid_config(dataset):
    for family in Catalogue().all(syntaxjax.Family):
        validate(config_for(dataset, {"model.family": family.name, **family.example_keys}))


@pytest.mark.slow
def test_sound_devices_pass():
    result = syntaxjax.check(families=["llama"])
    assert result["failed"] == [] and result["machine"]["devices"] == 4
    assert [row["way"] for row in result["agreement"]] == ["bfloat16", "float32, 4 devices"]
    assert result["resuming"]["passed"] and result["speed"]["tokens_per_second"] > 0


@pytest.mark.slow
def test_a_device_that_computes_something_else_fails(monkeypatch, capsys):
    weights = attention.attention_weights

    def wrong_in_bfloat16(architecture, queries, *more):
        return weights(architecture, queries * (1.25 if queries.dtype == "bfloat16" else 1), *more)

    monkeypatch.setattr(attention, "attention_weights", wrong_in_bfloat16)
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: jax.devices()[:1])
    monkeypatch.setattr(check, "resuming_and_speed", lambda *_: 1 / 0)
    assert main(["check", "--families", "llama", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["failed"] == [
        "resuming and speed: ZeroDivisionError: division by zero",
        "llama in bfloat16",
    ]


@pytest.mark.slow
def test_another_seed_and_alpha_compile_no_update(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    keys, largest = {"data.path": dataset, "smoothing.kind": "syntactic"}, []
    for seed, alpha in ((0, 0.2), (1, 0.3)):
        (said,) = finish(
            start(tmp_path / str(seed), keys | {"seed": seed, "smoothing.alpha": alpha})
        )
        files = (tmp_path / "syntaxjax" / "compiled").glob("*-cache")
        largest.append(sorted(files, key=os.path.getsize)[-3:])
        assert "machine" not in said.lower()  # of which XLA can complain when it loads a program
    assert largest[0] == largest[1] and len(largest[0]) == 3
