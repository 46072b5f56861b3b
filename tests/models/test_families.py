"""The newer families train with both losses, and work in the probes and in fine-tuning."""

import json

import numpy as np
import pytest
from support import BOTH_LOSSES, NEWER_FAMILIES, SENTENCES, config_for, logged

import syntaxjax
from syntaxjax.config.catalogue import Catalogue
from syntaxjax.models.families.base import StockConfig
from syntaxjax.runs.huggingface import read_architecture
from syntaxjax.storage.records import read_records


@pytest.fixture(scope="module")
def trained(request, dataset, tmp_path_factory):
    name, keys = NEWER_FAMILIES[request.param]
    keys = keys | BOTH_LOSSES | {"train.steps": 30, "optimizer.learning_rate": 1e-2}
    return syntaxjax.train(config_for(dataset, keys, name), tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize(
    "trained", ["qwen3", "modernbert", pytest.param("qwen2", marks=pytest.mark.slow)], indirect=True
)
def test_it_learns_and_goes_on_from_its_export(trained, dataset, tmp_path):
    losses = logged(trained.run.path, "dev_cross_entropy")
    assert losses[-1] < losses[0] - 1
    (exported,) = syntaxjax.export(trained, tmp_path / "model")
    keys = {"model.pretrained": exported, "train.steps": 1}
    name = "causal:tiny" if trained.objective.causal else "mlm:tiny"
    syntaxjax.train(config_for(dataset, keys, name), tmp_path / "more")
    assert logged(tmp_path / "more", "dev_cross_entropy")[0] == pytest.approx(losses[-1], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("trained", ["gpt_neox", "modernbert"], indirect=True)
def test_every_probe_takes_it(trained, synthetic):
    results = syntaxjax.track(trained, pairs=synthetic[2], limit=8)
    assert len(results) == 2 * 16
    assert all(np.isfinite(each[each["headline"]["key"]]) for each in results)


@pytest.mark.slow
@pytest.mark.parametrize(
    "trained", ["llama", "gpt_neox", "modernbert", "distilbert"], indirect=True
)
def test_transformers_gives_its_classifiers_outputs(trained, tmp_path):
    import torch
    import transformers

    rows = [("See", text, label) for text, label in zip(SENTENCES, "abbcb", strict=True)]
    syntaxjax.finetune(trained, rows[:4], tmp_path, dev=rows, epochs=1, learning_rate=0.05)
    run = tmp_path / "task" / "seed_0"
    network = transformers.AutoModelForSequenceClassification.from_pretrained(run / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    for record in read_records(run / "predictions.jsonl"):
        with torch.no_grad():
            logits = network(**tokenizer(*record["texts"], return_tensors="pt")).logits[0]
        np.testing.assert_allclose(record["outputs"], logits, atol=1e-5)


@pytest.mark.parametrize(
    ("model_type", "option", "value"),
    [
        ("llama", "rope_scaling", {"rope_type": "llama3", "factor": 8}),
        ("llama", "rope_parameters", {"rope_type": "yarn"}),
        ("llama", "attention_bias", True),
        ("qwen2", "use_sliding_window", True),
        ("qwen3", "layer_types", ["full_attention", "sliding_attention"]),
        ("gpt_neox", "attention_bias", False),
        ("modernbert", "norm_bias", True),
        ("modernbert", "layer_types", ["sliding_attention", "full_attention"]),
        ("gpt_neox", "rope_theta", 500),
        ("gpt_neox", "head_dim", 4),
        ("modernbert", "sliding_window", 3),
        ("distilbert", "sinusoidal_pos_embds", True),
    ],
    ids=json.dumps,
)
def test_an_option_that_is_not_implemented_is_refused_by_name(model_type, option, value):
    sizes = {"vocab_size": 99, "num_hidden_layers": 2, "hidden_size": 256}
    sizes |= {"num_attention_heads": 32, "intermediate_size": 8}
    config = StockConfig("model", sizes | {"model_type": model_type, option: value})
    with pytest.raises(syntaxjax.UserError, match=option.replace("parameters", "type")):
        read_architecture(config, Catalogue())
