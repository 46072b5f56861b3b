from types import SimpleNamespace

import jax
import numpy as np
import pytest
from support import PLANTED_HEADS, command, logged, write

import syntaxjax
from syntaxjax.cli.main import main
from syntaxjax.finetuning import seq2seq
from syntaxjax.probes.step import tuned_prefix

ROWS = [
    ("the dog", "* dog", "definite"),
    ("a cat", "cat", "indefinite"),
    ("the cat", "* cat", "definite"),
    ("a dog", "dog", "indefinite"),
]
QUICK = {"learning_rate": 0.01, "prefix_learning_rate": 0.1, "max_tokens": 32}


def tsv(path, rows):
    return write(path, "".join("\t".join(row) + "\n" for row in rows))


@pytest.mark.slow
def test_a_task_is_learned_scored_by_category_saved_and_reused(step, tmp_path):
    tsv(tmp_path / "cogs" / "train.tsv", ROWS)
    tsv(tmp_path / "cogs" / "gen.tsv", [*ROWS, ("a dog sleeps", "fly", "indefinite")])
    arguments = step, tmp_path / "cogs", tmp_path / "out"
    options = QUICK | {"task": "COGS", "epochs": 600, "scored_epochs": 2}
    # At QUICK's rates the loss keeps jumping, and rounding decides where the last epoch lands.
    options |= {"learning_rate": 0.003, "prefix_learning_rate": 0.03}
    result = syntaxjax.finetune_seq2seq(*arguments, **options)
    assert (result["metric"], result["score"]) == ("tree_match", 0.8)
    assert result["jackknife"] == pytest.approx([0.75] * 4 + [1])  # without each row in turn
    assert [each["tree_match"] for each in result["categories"].values()] == [1, 2 / 3]
    assert result["counts"]["seed 0"]["test_sources_in_training"] == 4

    run = tmp_path / "out" / "cogs" / "seed_0"
    assert [path.name for path in (run / "epochs").iterdir()] == ["test_599.jsonl"]
    sources, targets, _ = zip(*ROWS, strict=True)
    assert syntaxjax.generate(run / "model", sources, max_tokens=32) == list(targets)
    written = (run / "predictions.jsonl").stat().st_mtime_ns
    assert syntaxjax.finetune_seq2seq(*arguments, **options) == result
    assert (run / "predictions.jsonl").stat().st_mtime_ns == written
    with pytest.raises(syntaxjax.UserError, match="another epochs"):
        syntaxjax.finetune_seq2seq(*arguments, **options | {"epochs": 3})


def test_outputs_may_be_as_long_as_the_longest_target(step, tmp_path, monkeypatch):
    monkeypatch.setattr(seq2seq, "MAX_TOKENS", 4)
    monkeypatch.setattr(seq2seq, "run_seeds", lambda out, tunings, *_: tunings[0].recipe.max_tokens)
    target = "the dog and the cat and the dog"
    train, test = ([{"source": text, "target": text}] for text in ("dog", target))
    longest = syntaxjax.finetune_seq2seq(step, train, tmp_path, test=test)
    assert longest == len(step.tokenizer.encode([target])[0]) + 1


def test_own_rows_that_were_trained_on_are_not_scored(step, tmp_path, monkeypatch):
    def train(tuning, seed, folder, dtype):
        """It is right on its training rows alone."""
        return [
            {"source": source, "scored_target": target, "prediction": target * (n < 2)}
            | {"category": "", "cut": False, "epoch": 1}
            for n, (source, target, _) in enumerate(ROWS)
        ]

    monkeypatch.setattr(seq2seq._Sequences, "train", train)
    rows = [{"source": source, "target": target} for source, target, _ in ROWS]
    result = syntaxjax.finetune_seq2seq(step, rows[:2], tmp_path, test=rows)
    counts = result["counts"]["seed 0"]
    assert (result["score"], counts["test_rows"], counts["test_sources_in_training"]) == (0, 2, 2)


def test_the_best_epoch_on_dev_is_the_one_tested(step, tmp_path, monkeypatch):
    def right_in_epochs_2_and_4(model, examples, _):
        right = model.step_facts["finetuned"]["epoch"] in (2, 4)
        return [SimpleNamespace(ids=e.target if right else e.source, cut=False) for e in examples]

    monkeypatch.setattr(seq2seq, "decode_examples", right_in_epochs_2_and_4)
    for name in ("train", "dev", "test"):
        tsv(tmp_path / "atis" / f"{name}.tsv", [("a dog", "_to dog"), ("a cat", "( or cat dog )")])
    arities = write(tmp_path / "arities.csv", "Symbol;Arity\n_to;1\n")
    options = {"task": "atis", "arities": arities, "epochs": 6}
    result = syntaxjax.finetune_seq2seq(step, tmp_path / "atis", tmp_path / "out", **options)
    assert logged(tmp_path / "out" / "atis" / "seed_0", "dev_tree_match") == [0, 1, 0, 1, 0, 0]
    assert (result["counts"]["seed 0"]["last_epoch"], result["score"]) == (4, 1)


@pytest.mark.slow
def test_the_prefix_alone_is_tuned_and_then_analysed(
    step, synthetic, tmp_path, capsys, monkeypatch
):
    flags = "--task", "transformation", "--limit", 32, "--test_limit", 8, "--epochs", 1
    flags += "--model", step.name, "--data", synthetic[0], "--out", tmp_path, "--max_tokens", 32
    command(capsys, "finetune", *flags, "--prefix_only")
    run = tmp_path / "transformation" / "seed_0"
    tuned = syntaxjax.load_model(run / "model")
    jax.tree.map(
        np.testing.assert_array_equal, {n: tuned.params[n] for n in step.params}, step.params
    )
    assert np.abs(tuned.params["prefix"]["embedding"]).mean() > 3  # two steps at a rate of 10
    read = command(capsys, "eval", "read_prefix", "--model", run / "model")
    assert read["true_rules"].count("=") == len(read["vectors"]) == 3

    monkeypatch.setattr(tuned_prefix, "discover", lambda *_: PLANTED_HEADS)
    flags = "--model", run / "model", "--heads_from", step.name, "--data", run / "predictions.jsonl"
    masking = command(capsys, "eval", "prefix_masking", *flags, "--rules", "det=rev")
    assert (masking["examples"], masking["relations"]) == (8, ["det"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--test"),
        ("--test ROWS", "also a training row"),
        ("--task chunkin", "Did you mean chunking"),
        ("--test ROWS --regression", "--regression is not for a t5"),
        ("--test ROWS --limit 9", "too few to draw 9"),
        ("--test ROWS --epochs 0.5", "whole numbers"),
        ("--test ROWS --task atis", "--arities"),
        ("--test BAD --task slog", "bad.tsv, line 1: the target does not parse"),
    ],
)
def test_mistakes_are_named_before_training(step, tmp_path, capsys, flags, message):
    rows, bad = tsv(tmp_path / "rows.tsv", ROWS), tsv(tmp_path / "bad.tsv", [("a", "b ( c )")])
    flags = [{"ROWS": rows, "BAD": bad}.get(flag, flag) for flag in flags.split()]
    arguments = ["finetune", "--model", step.name, "--data", rows, "--out", tmp_path / "o", *flags]
    assert main(list(map(str, arguments))) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("o/*/"))
