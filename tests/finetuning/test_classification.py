import logging

import jax
import numpy as np
import pytest
from scipy.special import log_softmax
from support import SENTENCES, command, write

import syntaxjax
from syntaxjax.finetuning import classification as finetuning
from syntaxjax.finetuning.classification import task_metrics
from syntaxjax.finetuning.classifier import (
    ClassificationPipeline,
    ClassificationTask,
    bind_classifier,
    encode_example,
)
from syntaxjax.inference.batches import stack
from syntaxjax.storage.records import read_records

FAST = {"epochs": 40, "batch_size": 8, "learning_rate": 3e-3}


def table(path, labels, first="See"):
    rows = (f"{first}\t{text}\t{label}\n" for text, label in zip(SENTENCES, labels, strict=True))
    return write(path, "sentence1\tsentence2\tlabel\n" + "".join(rows) * 8)


def test_metrics_are_those_of_the_confusion_table():
    labels = np.repeat([1, 0, 1, 0], [6, 2, 3, 9])  # TP, FP, FN, TN
    predicted = np.repeat([1, 1, 0, 0], [6, 2, 3, 9])
    found = task_metrics(("accuracy", "f1", "macro_f1", "matthews"), labels, predicted)
    matthews = (6 * 9 - 2 * 3) / np.sqrt(8 * 9 * 11 * 12)
    expected = [15 / 20, 12 / 17, (12 / 17 + 18 / 23) / 2, matthews]
    assert list(found.values()) == pytest.approx(expected)
    assert task_metrics(["matthews"], labels, np.ones(20)) == {"matthews": 0}
    assert task_metrics(["spearman"], np.arange(5), np.exp(range(5)))["spearman"] == pytest.approx(
        1
    )


def test_truncation_takes_from_the_longer_text(masked):
    texts = (SENTENCES[2], SENTENCES[3])
    long, short = (each.ids for each in masked.tokenizer.encode(texts))
    encoded = encode_example(masked, texts, 2 * len(short) + 6)
    kept = [token for token in encoded.tokens if token not in masked.tokenizer.special_ids]
    assert (len(encoded.tokens), encoded.truncated) == (2 * len(short) + 6, True)
    assert kept == long[: len(kept) - len(short)] + short


def test_a_classifier_learns_and_is_not_trained_twice(model, tmp_path, monkeypatch):
    rows = table(tmp_path / "rows.tsv", "abbab")
    with pytest.raises(syntaxjax.UserError, match="also a training row"):
        syntaxjax.finetune(model, rows, tmp_path / "out", dev=rows)
    # The first text of a pair is cut to `max_length`, so these are read as the training rows are.
    rows = table(rows, "abbab", first="See " * 70)
    unseen = table(tmp_path / "dev.tsv", "abbab", first="See " * 71).read_text()
    wrong = table(tmp_path / "dev.tsv", "baaba", first="See " * 70).read_text().partition("\n")[2]
    options = {"dev": write(tmp_path / "dev.tsv", unseen + wrong), "max_length": 32, **FAST}
    result = syntaxjax.finetune(model, rows, tmp_path / "out", **options)
    metrics = result["task"]["metrics"]
    assert (metrics["seed 0"]["accuracy"], metrics["majority"]["accuracy"]) == (1, 0.6)
    assert result["task"]["dev_rows_in_training"] == 40
    assert result["jackknife"] == [1] * 40
    monkeypatch.setattr(finetuning, "fit", lambda *_: pytest.fail("trained again"))
    assert syntaxjax.finetune(model, rows, tmp_path / "out", **options) == result
    with pytest.raises(syntaxjax.UserError, match="another epochs"):
        syntaxjax.finetune(model, rows, tmp_path / "out", **options | {"epochs": 1})
    with pytest.raises(syntaxjax.UserError, match="another data"):
        syntaxjax.finetune(model, table(rows, "abbaa"), tmp_path / "out", **options)


def test_a_causal_model_gets_an_end_token_between_two_texts(causal):
    first, second = (each.ids for each in causal.tokenizer.encode(SENTENCES[:2]))
    start, end = map(causal.tokenizer.special, ("start", "end"))
    encoded = encode_example(causal, SENTENCES[:2], 64)
    assert encoded.tokens.tolist() == [start, *first, end, *second]


@pytest.mark.slow
def test_regression_over_seeds(masked, tmp_path, capsys):
    for split in ("train", "dev"):
        table(tmp_path / "glue" / "STS-B" / f"{split}.tsv", [0.5, 1, 2, 3, 4.5])
    flags = [f"--{name}={value}" for name, value in FAST.items()]
    paths = ("--model", masked.run.path, "--data", tmp_path / "glue", "--out", tmp_path / "out")
    result = command(capsys, "finetune", *paths, "--task", "all", "--seeds", "0,1", *flags)
    scores = [result["stsb"]["metrics"][f"seed {seed}"]["score"] for seed in (0, 1)]
    assert scores[0] != scores[1]
    assert result["score"] == pytest.approx(np.mean(scores))
    assert result["score"] > 0.7 > result["baseline"] == 0


def test_a_collapse_is_reported(masked, tmp_path, caplog):
    rows = write(tmp_path / "rows.csv", "text,label\n" + "Same.,a\n" * 3 + "Same.,b\n")
    dev = write(tmp_path / "dev.csv", rows.read_text().replace("Same", "Other"))
    with caplog.at_level(logging.WARNING):
        result = syntaxjax.finetune(masked, rows, tmp_path / "out", dev=dev)
    assert result["task"]["metrics"]["seed 0"]["collapsed"]
    assert "collapsed" in caplog.text


@pytest.fixture
def cut_bert(tmp_path):
    """The first two layers of bert-base-uncased, with its pooler and tokenizer."""
    import transformers

    name, folder = "bert-base-uncased", tmp_path / "bert"
    transformers.BertForPreTraining.from_pretrained(name, num_hidden_layers=2).save_pretrained(
        folder
    )
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", ["masked", "causal", "cut_bert"])
def test_transformers_gives_the_exported_classifiers_outputs(name, tmp_path, request):
    import torch
    import transformers

    model = request.getfixturevalue(name)
    rows = table(tmp_path / "rows.tsv", "abbcb")
    dev = table(tmp_path / "dev.tsv", "abbcb", first="Look")
    syntaxjax.finetune(model, rows, tmp_path / "out", dev=dev, epochs=0.1, batch_size=4)
    run = tmp_path / "out" / "task" / "seed_0"
    network = transformers.AutoModelForSequenceClassification.from_pretrained(run / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    for record in read_records(run / "predictions.jsonl")[:5]:
        with torch.no_grad():
            logits = network(**tokenizer(*record["texts"], return_tensors="pt")).logits[0]
        np.testing.assert_allclose(record["outputs"], logits, atol=1e-5)
        assert record["prediction"] == network.config.id2label[int(logits.argmax())]


def test_the_loss_of_a_packed_batch_is_that_of_its_examples_alone(model):
    architecture, labels = model.architecture, np.array([0, 1, 2, 1, 0])
    examples = [encode_example(model, [text], 64) for text in SENTENCES]
    pipeline = ClassificationPipeline(
        examples=examples, labels=labels, batch_size=5, steps=1, seed=0, devices=2
    )
    task = ClassificationTask(pipeline, architecture, model.objective.causal, classes=3)
    params = jax.tree.map(lambda x: 30 * x, task.initial_params(jax.random.key(0)))
    params["body"] = model.params["body"]
    rows = stack([{"tokens": each.tokens} for each in examples], 5, 64)
    at = np.array([[each.at] for each in examples])
    alone = jax.jit(lambda: bind_classifier(architecture, params)(rows, at, None)[:, 0])()
    term = jax.jit(lambda: task.loss_terms(params, pipeline.batch(0), 0, None, {}))()[
        "cross_entropy"
    ]
    assert term.divisor == 5
    assert term.total == pytest.approx(
        -log_softmax(alone, axis=1)[range(5), labels].sum(), rel=1e-5
    )
