"""The hybrid objective: its rows, its losses, its scores and its two exports."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import scipy.special
from support import (
    BOTH_LOSSES,
    SENTENCES,
    command,
    config_for,
    log_probabilities,
    logged,
    task_for,
)

import syntaxjax
from syntaxjax.cli.main import main
from syntaxjax.models.networks import bind
from syntaxjax.objectives.hybrid import Hybrid


@pytest.fixture(scope="module")
def hybrid(dataset, tmp_path_factory):
    keys = BOTH_LOSSES | {"train.steps": 40, "optimizer.learning_rate": 2e-2}
    config = config_for(dataset, keys, "hybrid:tiny")
    return syntaxjax.train(config, tmp_path_factory.mktemp("hybrid"))


@pytest.mark.parametrize("share", [0, 1 / 16, 0.5, 1])
def test_every_label_is_the_next_token_and_the_annotation_is_not_shifted(dataset, share):
    keys = {"data.batch_size": 64}
    causal = task_for(dataset, keys, "causal:tiny").pipeline.batch(0)
    batch = task_for(dataset, keys | {"hybrid.causal_share": share}, "hybrid:tiny").pipeline.batch(
        0
    )
    for name in ("word_ids", "parents", "segments", "positions"):
        np.testing.assert_array_equal(batch[name], causal[name])
    is_causal = batch.get("causal", np.full(64, share == 1))
    assert is_causal.mean() == share

    rows, slots = np.nonzero(batch["labels"] >= 0)
    at = batch["scored"][rows, slots] if "scored" in batch else slots
    np.testing.assert_array_equal(batch["labels"][rows, slots], causal["labels"][rows, at])
    is_changed = batch["tokens"] != causal["tokens"]
    assert not is_changed[is_causal].any()
    assert is_changed.any() == (share < 1)
    is_masked = ~is_causal[rows]
    is_changed[rows[is_masked], at[is_masked] + 1] = False
    assert not is_changed.any()  # each hidden token is predicted from its left


def test_the_terms_are_those_of_each_sentence_run_alone(dataset, hybrid):
    keys = {"z_loss.weight": 1.0, "attention_penalty.normalize": "sum", "data.batch_size": 4}
    task = task_for(dataset, keys, "hybrid:tiny")
    batch, scheduled = task.pipeline.batch(0), task.losses.schedule(4, 0)
    terms = jax.jit(lambda p: task.loss_terms(p, batch, 0, None, scheduled))(hybrid.params)
    counts = hybrid.run.dataset().pos_counts

    @jax.jit
    def alone(tokens, length, causal):
        real = (np.arange(32) < length)[None] * 1
        rows = {"tokens": tokens[None], "segments": real, "positions": np.arange(32)[None]}
        network = bind(hybrid.architecture, hybrid.params)
        out = network.body(rows | {"causal": causal}, observe=lambda heads: heads.weights[0])
        return network.logits(out.final)[0], out.observed

    sums, weight_sum, penalty = np.zeros(3), 0, 0
    for row, is_causal in enumerate(batch["causal"]):
        for segment in range(1, batch["segments"][row].max() + 1):
            (at,) = np.nonzero(batch["segments"][row] == segment)
            tokens = np.pad(batch["tokens"][row, at], (0, 32 - len(at)))
            logits, attention = map(np.asarray, alone(tokens, len(at), np.array([is_causal])))
            labels = np.pad(batch["labels"][row, at], (0, 32 - len(at)), constant_values=-1)
            asked, weight = labels >= 0, 1 if is_causal else 1 / 0.3
            normaliser = scipy.special.logsumexp(logits, axis=1)
            smoothed = np.asarray(syntaxjax.smoothed_cross_entropy(logits, labels, counts))
            values = normaliser - logits[np.arange(32), labels], smoothed, normaliser**2
            sums += [weight * each[asked].sum() for each in values]
            weight_sum += weight * asked.sum()
            words = batch["word_ids"][row, at]
            for word, parent in zip(at, batch["parents"][row, at] - 1, strict=True):
                if parent >= 0:
                    child, head = (np.flatnonzero(words == each) for each in (word, parent))
                    for source, target in ((child, head), (head, child)):
                        penalty += attention[:, :, source][..., target].sum(-1).mean(-1).max()

    names = ("cross_entropy", "smoothed_cross_entropy", "z_loss")
    found = [terms[name].total / terms[name].divisor for name in names]
    np.testing.assert_allclose(found, sums / weight_sum, rtol=1e-5)
    assert terms["attention_penalty"].total == pytest.approx(penalty, rel=1e-5)


def test_it_learns_and_scores_in_both_ways(hybrid, synthetic, capsys):
    losses = logged(hybrid.run.path, "dev_cross_entropy")
    assert losses[-1] < losses[0] - 1
    kinds = [
        logged(hybrid.run.path, f"dev_{kind}_cross_entropy")[-1] for kind in ("causal", "masked")
    ]
    assert min(kinds) < losses[-1] < max(kinds)
    tokenizer, text = hybrid.tokenizer, SENTENCES[1]
    ids = np.array([tokenizer.special("start"), *tokenizer.encode([text])[0].ids])
    at = np.arange(1, len(ids))
    hidden = [np.where(np.arange(len(ids)) == n, tokenizer.special("mask"), ids) for n in at]
    mntp = sum(log_probabilities(hybrid, hidden[n - 1])[n - 1, ids[n]] for n in at)
    left_to_right = dataclasses.replace(hybrid, objective=Hybrid(causal_share=1))
    causal = log_probabilities(left_to_right, ids)[at - 1, ids[at]].sum()
    assert abs(mntp - causal) > 1e-2
    for scoring, expected in ((None, mntp), ("mntp", mntp), ("causal", causal)):
        scores = syntaxjax.score_sentences(hybrid, [text], scoring=scoring)
        assert scores == [pytest.approx(expected, abs=1e-4)]
    flags = "--model", hybrid.name, "--data", synthetic[2], "--limit", 1, "--scoring", "mntp"
    assert command(capsys, "eval", "pairs", *flags)["scoring"] == "mntp"


@pytest.mark.parametrize(
    ("share", "scoring", "head"), [(0, "causal", "causal"), (1, "mntp", "masked")]
)
def test_a_direction_that_was_not_trained_is_refused(hybrid, tmp_path, share, scoring, head):
    model = dataclasses.replace(hybrid, objective=Hybrid(causal_share=share))
    with pytest.raises(syntaxjax.UserError, match="scoring"):
        syntaxjax.score_sentences(model, SENTENCES, scoring=scoring)
    with pytest.raises(syntaxjax.UserError, match=f"not trained as a {head} model"):
        syntaxjax.export(model, tmp_path / "model", head=head)


@pytest.mark.parametrize(
    ("head", "scoring", "stock", "warning"),
    [
        ("masked", "mntp", "ModernBertForMaskedLM", "position to its left"),
        ("causal", "causal", "ModernBertDecoderForCausalLM", "export with `--as masked`"),
    ],
)
def test_each_export_opens_with_its_own_scoring(
    hybrid, tmp_path, capsys, head, scoring, stock, warning
):
    assert main(["export", "--model", hybrid.name, "--out", str(tmp_path), "--as", head]) == 0
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == [stock]
    assert warning in capsys.readouterr().err
    assert warning in (tmp_path / "README.md").read_text()
    assert syntaxjax.score_sentences(tmp_path, SENTENCES[1:2]) == pytest.approx(
        syntaxjax.score_sentences(hybrid, SENTENCES[1:2], scoring=scoring), abs=1e-5
    )


def test_a_series_does_not_mix_the_two_exports(hybrid, tmp_path):
    syntaxjax.export(hybrid, tmp_path, all_checkpoints=True)
    with pytest.raises(syntaxjax.UserError, match="holds an export --as masked"):
        syntaxjax.export(hybrid, tmp_path, all_checkpoints=True, head="causal")


@pytest.mark.slow
def test_every_probe_takes_it(hybrid, synthetic):
    results = syntaxjax.track(hybrid, pairs=synthetic[2], limit=8)
    assert all(np.isfinite(each[each["headline"]["key"]]) for each in results)
