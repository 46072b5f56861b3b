"""Exports under the transformers that BabyLM's pipeline pins, and under today's."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from support import AWKWARD_TEXT, SENTENCES, config_for

import syntaxjax
from syntaxjax.objectives.hybrid import Hybrid
from syntaxjax.objectives.mlm import Mlm

pytestmark = pytest.mark.slow

PINNED = "4.51.3"
TEXTS = [*SENTENCES[:2], AWKWARD_TEXT[1]]
WINDOWED = {"model.layers": 3, "modernbert.local_window": 2, "modernbert.global_every": 2}
FAMILIES = {
    "modernbert": ("hybrid:tiny", WINDOWED),
    "llama": (
        "llama:tiny",
        {"model.heads": 4, "model.key_value_heads": 2, "model.rotary_base": 50},
    ),
    "roberta": ("mlm:tiny", {}),
    "bert": ("mlm:tiny", {"model.family": "bert", "model.pre_norm": False}),
}
#: By the pipeline's backend: an objective that it suits, the kind of class, and our scoring.
BACKENDS = {
    "mntp": (Hybrid(), "masked", "mntp"),
    "causal": (Hybrid(), "causal", "causal"),
    "mlm": (Mlm(), "masked", "original"),
}


@pytest.fixture(scope="module")
def exports(synthetic, dataset, tmp_path_factory):
    """By FOLDER:BACKEND, our own scores. Large random weights make every mistake show."""
    folder, generator, found = tmp_path_factory.mktemp("exports"), np.random.default_rng(0), {}
    syntaxjax.prepare(synthetic[1], folder / "bytes", vocab_size=420, byte_level=True, workers=1)
    for family, (name, keys) in FAMILIES.items():
        data = folder / "bytes" if family in ("modernbert", "llama") else dataset
        keys = keys | {"train.steps": 1, "model.max_positions": 512}
        model = syntaxjax.train(config_for(data, keys, name), folder / family)
        params = jax.tree.map(
            lambda x: x + generator.normal(0, 0.2, x.shape).astype("f"), model.params
        )
        # The pipeline reads a text whole, where we would slide a window of the trained length.
        model = dataclasses.replace(model, trained_length=512)
        for backend, (objective, head, scoring) in BACKENDS.items():
            changed = dataclasses.replace(model, params=params, objective=objective)
            (out,) = syntaxjax.export(changed, folder / f"{family}_{backend}", head=head)
            scores = syntaxjax.score_sentences(changed, TEXTS, scoring=scoring)
            assert syntaxjax.score_sentences(out, TEXTS) == pytest.approx(scores, abs=1e-4)
            found[f"{out}:{backend}"] = scores
    return found


def scored_by_transformers(exports, **environment):
    script = Path(__file__).with_name("as_the_pipeline.py")
    done = subprocess.run(
        [sys.executable, script, json.dumps(TEXTS), *exports],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_todays_transformers_scores_every_export_as_we_do(exports):
    found = scored_by_transformers(exports)["scores"]
    for name, ours in exports.items():
        assert found[name] == pytest.approx(ours, abs=1e-3), name


def test_the_pinned_transformers_does_too_unless_the_export_says_otherwise(exports, tmp_path):
    packages = f"transformers=={PINNED}", "tokenizers==0.21.1", "huggingface_hub==0.30.2"
    install = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"
    subprocess.run([*install, "--target", tmp_path, *packages], check=True)
    found = scored_by_transformers(exports, PYTHONPATH=str(tmp_path), USE_FLAX="0")
    assert found["version"] == PINNED
    lacking = set()
    for name, ours in exports.items():
        folder = Path(name.rpartition(":")[0])
        if f"pins {PINNED}, which has no such class" in (folder / "README.md").read_text():
            assert found["scores"][name] is None
            lacking.add(folder.name)
        else:
            assert found["scores"][name] == pytest.approx(ours, abs=1e-3), name
    assert lacking == {"modernbert_causal", "llama_mntp", "llama_mlm"}
