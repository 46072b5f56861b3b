import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import pipeline_for

from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.objectives import mlm
from syntaxjax.training.data import EpochOrder


def restored_tokens(batch):
    tokens = batch["tokens"].copy()
    rows, slots = np.nonzero(batch["labels"] >= 0)
    tokens[rows, batch["scored"][rows, slots]] = batch["labels"][rows, slots]
    return tokens


@given(st.integers(1, 50), st.integers(0, 1000))
def test_each_epoch_has_every_item_once(items, seed):
    for epoch in np.reshape(EpochOrder(items, seed).take(0, 3 * items), (3, items)):
        assert sorted(epoch) == list(range(items))


@pytest.mark.parametrize(("length", "context"), [(12, "sentence"), (64, "document")])
def test_an_epoch_holds_every_token_of_the_dataset(dataset, length, context):
    changes = {"data.sequence_length": length, "data.context": context, "data.batch_size": 1}
    pipeline, opened = pipeline_for(dataset, changes), Dataset(dataset)
    batches = map(pipeline.batch, range(len(pipeline.rows)))
    tokens = np.concatenate([restored_tokens(batch)[batch["segments"] > 0] for batch in batches])
    counts = np.bincount(tokens, minlength=420)
    counts[opened.tokenizer.special_ids] = 0
    np.testing.assert_array_equal(counts, opened.token_counts)


def test_packed_arcs_join_the_words_that_the_treebank_joins(dataset):
    opened = Dataset(dataset)
    arcs = {
        (word.form, sentence.words[word.head - 1].form)
        for sentence in opened.train
        for word in sentence.words
        if word.head > 0
    }
    batch, found = pipeline_for(dataset, {"data.sequence_length": 64}).batch(0), []
    for tokens, words, parents in zip(
        restored_tokens(batch), batch["word_ids"], batch["parents"], strict=True
    ):
        forms = [opened.tokenizer.decode(tokens[words == w]).strip() for w in range(len(parents))]
        found += [(forms[w], forms[parent - 1]) for w, parent in enumerate(parents) if parent > 0]
    assert len(found) > 100
    assert set(found) <= arcs


def test_masking_has_its_rates_and_spares_special_tokens(dataset):
    pipeline, tokenizer = (
        pipeline_for(dataset, {"data.batch_size": 512}),
        Dataset(dataset).tokenizer,
    )
    batch = pipeline.batch(0)
    chosen = batch["labels"] >= 0
    shown = np.take_along_axis(batch["tokens"], batch["scored"], axis=1)[chosen]
    text = ~np.isin(restored_tokens(batch), tokenizer.special_ids)
    assert chosen.sum() / text.sum() == pytest.approx(0.15, abs=0.01)
    assert np.mean(shown == tokenizer.special("mask")) == pytest.approx(0.9, abs=0.025)
    assert not np.isin(batch["labels"][chosen], tokenizer.special_ids).any()
    np.testing.assert_array_equal(batch["tokens"], pipeline.batch(0)["tokens"])


def test_a_causal_label_is_the_next_token_of_the_same_sentence(dataset):
    batch = pipeline_for(dataset, name="causal:tiny").batch(0)
    segments, labels = batch["segments"], batch["labels"][:, :-1]
    continues = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
    np.testing.assert_array_equal(labels[continues], batch["tokens"][:, 1:][continues])
    assert set(labels[~continues]) <= {-1, Dataset(dataset).tokenizer.special("end")}


def chosen_tokens(batch):
    chosen = np.zeros(batch["tokens"].shape, bool)
    rows, slots = np.nonzero(batch["labels"] >= 0)
    chosen[rows, batch["scored"][rows, slots]] = True
    return chosen


@pytest.mark.parametrize("unit", ["token", "word", "span"])
def test_the_masking_rate_follows_its_schedule_in_one_shape(dataset, unit):
    changes = {"masking.start_rate": 0.4, "masking.unit": unit, "train.steps": 101}
    pipeline = pipeline_for(dataset, changes | {"data.batch_size": 1024, "eval.tokens": 0})
    batches = [pipeline.batch(step) for step in (0, 50, 100)]
    for batch, rate in zip(batches, (0.4, 0.275, 0.15), strict=True):
        is_text = batch["word_ids"] >= 0
        assert chosen_tokens(batch)[is_text].mean() == pytest.approx(rate, abs=0.005)
        assert not chosen_tokens(batch)[~is_text].any()
        assert batch["labels"].shape == batches[0]["labels"].shape
    held_out = next(pipeline.held_out_batches())
    assert chosen_tokens(held_out)[held_out["word_ids"] >= 0].mean() == pytest.approx(
        0.15, abs=0.02
    )


def test_whole_words_are_chosen_together_and_share_their_fate(dataset):
    changes = {"masking.unit": "word", "masking.mask_share": 0.5, "masking.random_share": 0.0}
    batch = pipeline_for(dataset, changes | {"data.batch_size": 256}).batch(0)
    words, chosen = batch["word_ids"], chosen_tokens(batch)
    is_masked = batch["tokens"] == Dataset(dataset).tokenizer.special("mask")
    is_later_piece = (words >= 0) & (words != np.arange(words.shape[1]))
    assert (chosen & is_later_piece).sum() > 50
    for flags in (chosen, is_masked):
        np.testing.assert_array_equal(
            flags[is_later_piece], np.take_along_axis(flags, words, 1)[is_later_piece]
        )


@pytest.mark.parametrize("share", [0.2, 1.0])
def test_a_split_word_has_parts_that_are_chosen_apart(dataset, share):
    changes = {"masking.unit": "word", "masking.split_share": share, "masking.rate": 0.3}
    batch = pipeline_for(dataset, changes | {"data.batch_size": 2048}).batch(0)
    words, chosen = batch["word_ids"], chosen_tokens(batch)
    assert chosen[words >= 0].mean() == pytest.approx(0.3, abs=0.005)
    is_later_piece = (words >= 0) & (words != np.arange(words.shape[1]))
    differs = chosen != np.roll(chosen, 1, axis=1)
    # Two parts that are chosen independently differ with probability 2 * rate * (1 - rate).
    assert differs[is_later_piece].mean() == pytest.approx(share * 2 * 0.3 * 0.7, rel=0.1)


def test_spans_are_uniform_in_length():
    random, is_text = np.random.default_rng(0), np.ones((2000, 512), int)
    starts = mlm.span_starts(is_text.shape, 3, random)
    choice = mlm.choose_units(is_text, starts, 0.01, 10, random)
    _, lengths = np.unique(choice.fates[choice.is_used], return_counts=True)
    np.testing.assert_allclose(np.bincount(lengths)[1:] / len(lengths), 1 / 3, atol=0.03)
    follows = choice.is_used[:, 1:] & (np.diff(choice.fates) == 0)
    assert (np.diff(choice.positions)[follows] == 1).all()


def test_short_epochs_come_first_and_each_epoch_has_every_token(dataset):
    changes = {"data.sequence_length": 64, "data.context": "document", "data.batch_size": 7}
    pipeline = pipeline_for(dataset, changes | {"data.short_epochs": 2, "data.short_length": 24})
    opened, short, long = Dataset(dataset), 2 * len(pipeline.epochs.short_rows), len(pipeline.rows)
    batches = [pipeline.batch(step) for step in range((short + long) // 7 + 1)]
    tokens = np.concatenate(list(map(restored_tokens, batches)))
    positions = np.concatenate([batch["positions"] for batch in batches])
    assert positions[:short].max() == 23
    assert positions[short : short + long].max() == 63
    for start, end in ((0, short // 2), (short // 2, short), (short, short + long)):
        counts = np.bincount(tokens[start:end].ravel(), minlength=420)
        counts[opened.tokenizer.special_ids] = 0
        np.testing.assert_array_equal(counts, opened.token_counts)
    seen = np.cumsum([np.sum(batch["word_ids"] >= 0) for batch in batches])
    progress = [pipeline.progress(step + 1) for step in range(len(batches))]
    assert [each["tokens_seen"] for each in progress] == seen.tolist()
    assert [each.get("length_limit") for each in progress[short // 7 - 1 :][:2]] == [24, None]
