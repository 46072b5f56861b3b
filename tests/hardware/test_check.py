"""`syntaxjax check`, and the cache of compiled programs."""

import itertools
import json
import os

import jax
import jax.numpy as jnp
import pytest
from processes import finish, start
from support import config_for

import syntaxjax
from syntaxjax.cli.main import main
from syntaxjax.config.catalogue import Catalogue
from syntaxjax.config.shipped import SHIPPED
from syntaxjax.hardware import check
from syntaxjax.losses.tag_head import TagHead
from syntaxjax.models import attention
from syntaxjax.runs.record import Components
from syntaxjax.runs.validation import validate
from syntaxjax.training import optimizer


def test_every_familys_example_is_a_valid_config(dataset):
    for family in Catalogue().all(syntaxjax.Family):
        validate(config_for(dataset, {"model.family": family.name, **family.example_keys}))


def test_the_hybrid_has_every_shipped_loss_on(dataset):
    losses = Components.of(validate(config_for(dataset, check.HYBRID)).values).losses
    assert {loss.name for loss in losses} == set(SHIPPED["loss"])


@pytest.mark.slow
def test_sound_devices_pass_though_their_logarithm_is_a_tpus(monkeypatch):
    def like_a_v4(function):
        def inexact(*arguments, **options):
            is_reference = jax.sharding.get_abstract_mesh().size < 4
            return function(*arguments, **options) * (1 if is_reference else 1 + 5e-4)

        return inexact

    monkeypatch.setattr(jnp, "log", like_a_v4(jnp.log))
    monkeypatch.setattr(jax.nn, "logsumexp", like_a_v4(jax.nn.logsumexp))
    result = syntaxjax.check(families=["llama"])
    assert result["failed"] == [] and result["machine"]["devices"] == 4
    rows = {(row["family"], row["way"]): row for row in result["agreement"]}
    cases, ways = ("llama", "hybrid with all losses"), ("bfloat16", "float32, 4 devices")
    assert list(rows) == [*itertools.product(cases, ways), ("Muon", "its update")]
    assert rows["llama", "float32, 4 devices"]["loss_error"] > 4e-4
    assert result["stacking"]["passed"] and result["resuming"]["passed"]
    assert result["speed"]["tokens_per_second"] > 0


@pytest.mark.slow
def test_a_device_that_computes_something_else_fails(monkeypatch, capsys):
    weights, terms = attention.attention_weights, TagHead.terms

    def wrong_in_bfloat16(architecture, queries, *more):
        is_wrong = (architecture.family, architecture.dtype) == ("llama", "bfloat16")
        return weights(architecture, queries * (1.25 if is_wrong else 1), *more)

    def small_loss_wrong_in_bfloat16(self, params, seen):
        is_wrong = self.context.architecture.dtype == "bfloat16"
        return jax.tree.map(
            lambda term: term._replace(total=term.total + is_wrong * 0.1 * term.divisor),
            terms(self, params, seen),
            is_leaf=lambda term: isinstance(term, syntaxjax.LossTerm),
        )

    monkeypatch.setattr(attention, "attention_weights", wrong_in_bfloat16)
    monkeypatch.setattr(TagHead, "terms", small_loss_wrong_in_bfloat16)
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: jax.devices()[:1])
    monkeypatch.setattr(check, "stacking", lambda *_: {"stacking": {"passed": False}})
    monkeypatch.setattr(check, "resuming_and_speed", lambda *_: 1 / 0)
    assert main(["check", "--families", "llama", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["failed"] == [
        "resuming and speed: ZeroDivisionError: division by zero",
        "llama in bfloat16",
        "hybrid with all losses in bfloat16",
        "stacking",
    ]


def test_muon_that_is_wrong_on_a_mesh_fails(dataset, monkeypatch):
    orthogonalised = optimizer._orthogonalised

    def wrong_on_a_mesh(tree, coefficients):
        is_wrong = jax.sharding.get_abstract_mesh().size > 1
        return orthogonalised(tree, coefficients * (0.95 if is_wrong else 1))

    monkeypatch.setattr(optimizer, "_orthogonalised", wrong_on_a_mesh)
    assert not check.agreement_of_muon(str(dataset))["passed"]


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
