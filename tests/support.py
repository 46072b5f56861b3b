"""Small models, stored references, and the command line, for all tests."""

import json
from pathlib import Path

import jax
import numpy as np

import syntaxjax
from syntaxjax.cli.main import main
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.models.networks import bind
from syntaxjax.runs.setup import set_up
from syntaxjax.runs.validation import validate
from syntaxjax.storage.records import read_records

SMALL = {
    "model.width": 16,
    "model.heads": 2,
    "model.feedforward": 32,
    "model.max_positions": 64,
    "data.batch_size": 8,
    "data.sequence_length": 32,
    "train.steps": 4,
    "train.log_every": 1,
    "train.devices": 1,
    "eval.tokens": 300,
}
STEP = {
    "model.width": 32,
    "model.layers": 2,
    "model.decoder_layers": 1,
    "model.max_positions": 128,
    "data.sequence_length": 16,
    "step.held_out_examples": 40,
}
# A model as small as the tests' has no look-up heads of its own.
PLANTED_HEADS = [
    {"relation": "det", "layer": 0, "head": 1},
    {"relation": "root", "layer": 1, "head": 0},
]
BOTH_LOSSES = {"smoothing.kind": "syntactic", "attention_penalty.weight": 0.1}
_SHARED_HEADS = {"model.heads": 4, "model.key_value_heads": 2, "model.rotary_base": 50}
NEWER_FAMILIES = {
    "llama": ("llama:tiny", _SHARED_HEADS),
    "qwen2": ("llama:tiny", _SHARED_HEADS | {"model.family": "qwen2"}),
    "modernbert": (
        "mlm:tiny",
        {
            "model.family": "modernbert",
            "model.layers": 3,
            "modernbert.local_window": 2,
            "modernbert.global_every": 2,
        },
    ),
    "distilbert": (
        "mlm:tiny",
        {"model.family": "distilbert", "model.pre_norm": False, "model.norm_epsilon": 1e-12},
    ),
    "gpt_neox": ("causal:tiny", {"model.family": "gpt_neox", "model.width": 32}),
    "qwen3": ("llama:tiny", _SHARED_HEADS | {"model.family": "qwen3"}),
}
SENTENCES = [
    "The dogs near the river sleep.",
    "Who sang?",
    "A teacher that the children like was seen by the farmers.",
    "Birds fly.",
    "The old woman reads unbelievably quickly.",
]
AWKWARD_TEXT = [
    "Café naïve Ångström, e\u0301",
    "I can't, won't  and   shouldn't've.",
    "emoji 👩‍👩‍👧 🙂!",
    "Привет, мир. 你好，世界。 مرحبا",
]
#: A user's design, with a loss that can end its process, and quick final measurements.
OWN_DESIGN = """
import os
import syntaxjax

class Shrink(syntaxjax.WeightedLoss):
    name = "shrink"
    dies: bool = syntaxjax.field(False, "Ends the process.")

    def reads(self):
        return syntaxjax.Reads(hidden=[1])

    def terms(self, params, seen):
        if self.dies:
            os._exit(1)
        return syntaxjax.LossTerm((seen.hidden[1] ** 2).sum(), seen.batch["tokens"].size)

def get_study():
    on = {"shrink.weight": 0.1}
    arms = {"dies": on | {"shrink.dies": True}, "plain": {}, "shrink": on}
    return {"components": [Shrink], "arms": arms, "limit": 1}
"""


def config_for(dataset, settings=None, name="mlm:tiny"):
    return syntaxjax.load_config(name, SMALL | {"data.path": dataset} | (settings or {}))


def task_for(dataset, changes=None, name="mlm:tiny"):
    config = config_for(dataset, BOTH_LOSSES | (changes or {}), name)
    return set_up(validate(config), Dataset(dataset), jax.devices()[:1]).trainer.task


def pipeline_for(dataset, changes=None, name="mlm:tiny"):
    return task_for(dataset, changes, name).pipeline


def logged(run, key="loss"):
    return [record[key] for record in read_records(run / "metrics.jsonl") if key in record]


def reference(name):
    return json.loads((Path(__file__).parent / "references" / f"{name}.json").read_text())


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def command(capsys, *arguments):
    """The JSON that a successful command prints."""
    capsys.readouterr()
    status = main([*map(str, arguments), "--json"])
    output = capsys.readouterr()
    assert status == 0, output.err
    return json.loads(output.out)


@jax.jit(static_argnums=(0, 1))
def _logits(architecture, causal, params, tokens, length):
    real = (np.arange(tokens.shape[1]) < length)[None]
    rows = {"tokens": tokens, "segments": real * 1, "positions": real * np.arange(real.size)}
    rows["causal"] = causal
    network = bind(architecture, params)
    return jax.nn.log_softmax(network.logits(network.body(rows).final))[0]


def token_surprisals(model, text):
    """Of each token of a text under a causal model, in nats."""
    ids = np.array([model.tokenizer.special("start"), *model.tokenizer.encode([text])[0].ids])
    return -log_probabilities(model, ids)[np.arange(len(ids) - 1), ids[1:]]


def surprisal_after(model, prefix, continuation):
    known = len(model.tokenizer.encode([prefix])[0])
    return token_surprisals(model, f"{prefix} {continuation}")[known:].sum()


def write_lines(path, records):
    return write(path, "".join(json.dumps(record) + "\n" for record in records))


def log_probabilities(model, ids):
    """[T, V] of one sequence, with none of the probes' batching or shortcuts."""
    tokens = np.pad(ids, (0, 64 - len(ids)))[None]
    logits = _logits(model.architecture, model.objective.causal, model.params, tokens, len(ids))
    return np.asarray(logits)[: len(ids)]
