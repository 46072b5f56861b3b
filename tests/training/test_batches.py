import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BOTH_LOSSES, config_for

from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.runs.pretraining.assembly import assemble
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.order import EpochOrder


def task_for(dataset, changes=None, name="mlm:tiny"):
    config = config_for(dataset, BOTH_LOSSES | (changes or {}), name)
    return assemble(config, Dataset(dataset), Mesh(jax.devices()[:1])).program.turns[0].task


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
    task, opened = task_for(dataset, changes), Dataset(dataset)
    batches = map(task.batch, range(len(task.rows)))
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
    batch, found = task_for(dataset, {"data.sequence_length": 64}).batch(0), []
    for tokens, words, parents in zip(
        restored_tokens(batch), batch["word_ids"], batch["parents"], strict=True
    ):
        forms = [opened.tokenizer.decode(tokens[words == w]).strip() for w in range(len(parents))]
        found += [(forms[w], forms[parent - 1]) for w, parent in enumerate(parents) if parent > 0]
    assert len(found) > 100
    assert set(found) <= arcs


def test_masking_has_its_rates_and_spares_special_tokens(dataset):
    task, tokenizer = task_for(dataset, {"data.batch_size": 512}), Dataset(dataset).tokenizer
    batch = task.batch(0)
    chosen = batch["labels"] >= 0
    shown = np.take_along_axis(batch["tokens"], batch["scored"], axis=1)[chosen]
    text = ~np.isin(restored_tokens(batch), tokenizer.special_ids)
    assert chosen.sum() / text.sum() == pytest.approx(0.15, abs=0.01)
    assert np.mean(shown == tokenizer.special("mask")) == pytest.approx(0.9, abs=0.025)
    assert not np.isin(batch["labels"][chosen], tokenizer.special_ids).any()
    np.testing.assert_array_equal(batch["tokens"], task.batch(0)["tokens"])


def test_a_causal_label_is_the_next_token_of_the_same_sentence(dataset):
    batch = task_for(dataset, name="causal:tiny").batch(0)
    segments, labels = batch["segments"], batch["labels"][:, :-1]
    continues = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
    np.testing.assert_array_equal(labels[continues], batch["tokens"][:, 1:][continues])
    assert set(labels[~continues]) <= {-1, Dataset(dataset).tokenizer.special("end")}
