"""Packed rows ask what their inputs ask, and batches are full on one device and on eight."""

import dataclasses
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import AWKWARD_TEXT, SENTENCES

import syntaxjax
from syntaxjax.inference import batches, packed_scores, packing, questions, scoring

#: With so few tokens and labels, many inputs start alike.
STEPS = st.lists(st.tuples(st.integers(0, 1), st.integers(-1, 1)), min_size=1, max_size=70)


def path_to(row, node):
    """In depth-first order, a token's parent is the last one before it that is less deep."""
    depths = row["positions"][: node + 1]
    return [row["tokens"][np.flatnonzero(depths == d)[-1]] for d in range(depths[-1] + 1)]


@settings(max_examples=40)
@given(st.lists(STEPS, min_size=1, max_size=40))
def test_a_tree_predicts_each_label_from_the_tokens_before_it(paths):
    inputs = [dict(zip(("tokens", "labels"), np.transpose(path), strict=True)) for path in paths]
    found = {
        number: [(path_to(row, row["at"][slot]), row["labels"][slot]) for slot in slots]
        for held, row in packing.prefix_trees(inputs)
        for number, slots in held
    }
    assert found == {
        number: [(list(row["tokens"][: at + 1]), x) for at, x in enumerate(row["labels"]) if x >= 0]
        for number, row in enumerate(inputs)
    }


@given(st.lists(st.integers(1, 300), min_size=1, max_size=40))
def test_a_segment_is_its_input(lengths):
    inputs = [{"tokens": range(n, 2 * n), "at": n // 2, "label": i} for i, n in enumerate(lengths)]
    found = {}
    for held, row in packing.side_by_side(inputs):
        for number, slot in held:
            (at,), (label,) = row["at"][slot], row["labels"][slot]
            own = row["segments"] == row["segments"][at]
            assert list(row["positions"][own]) == list(range(own.sum()))
            found[number] = list(row["tokens"][own]), row["positions"][at], label
    assert found == {i: (list(x["tokens"]), x["at"], x["label"]) for i, x in enumerate(inputs)}


def test_a_shared_start_is_read_once_however_many_endings_it_has():
    inputs = [{"tokens": [1, 2, 3], "labels": [2, 3, last]} for last in range(600)]
    rows = [row for _, row in packing.prefix_trees(inputs)]
    assert [row["segments"].sum() for row in rows] == [3, 3]


def test_a_nan_does_not_reach_the_other_sentences_of_its_row(model):
    good, spoilt = (e.ids for e in model.tokenizer.encode(["Birds fly.", SENTENCES[2]]))
    place = len(good) + 4
    assert place < len(spoilt)
    params = jax.tree.map(np.array, model.params)
    params["body"]["positions"]["embedding"][place] = np.nan
    broken = dataclasses.replace(model, params=params)
    scores = syntaxjax.score_sentences(broken, ["Birds fly.", SENTENCES[2]])
    assert scores[0] == pytest.approx(syntaxjax.score_sentences(model, ["Birds fly."])[0], rel=1e-6)
    assert np.isnan(scores[1])


@pytest.mark.parametrize("scale", [30, 3000], ids=["usual logits", "logits that overflow a sum"])
def test_trees_of_short_and_long_inputs_score_as_each_input_does_alone(causal, scale):
    random, size = np.random.default_rng(0), causal.architecture.vocab_size
    lengths = [1, packed_scores.SHORT, packed_scores.SHORT + 1, *random.integers(1, 64, 60)]
    tokens = (random.random((len(lengths), 64)) < 0.2).astype(int)  # many start alike
    rows = {"tokens": tokens, "labels": random.integers(size, size=(2, 64))[tokens, range(64)]}
    params = jax.tree.map(lambda x: 10 * x if x.ndim == 2 else x, causal.params)
    params["body"]["final_norm"]["scale"] *= scale / 10
    model = dataclasses.replace(causal, params=params)

    whole = rows | {"segments": np.ones_like(tokens), "positions": np.indices(tokens.shape)[1]}
    alone = questions.log_probabilities(model.architecture, params, whole | {"causal": True})
    inputs = [{name: x[row, :n] for name, x in rows.items()} for row, n in enumerate(lengths)]
    packed = dict(questions.answers(model, enumerate(inputs)))
    for row, length in enumerate(lengths):
        np.testing.assert_allclose(packed[row], alone[row, :length], atol=1e-5 * scale)


def test_text_that_is_encoded_word_by_word_has_the_tokens_and_words_of_the_whole(masked):
    assert masked.tokenizer.encodes_words_alone
    texts = [*SENTENCES, AWKWARD_TEXT[1], " word", "(a)--b ... </s> <mask>c "]
    with_other_script = scoring.encode_sentences(masked, [*texts, "\u00e9"])
    np.testing.assert_equal(scoring.encode_sentences(masked, texts), with_other_script[:-1])


def test_an_accelerators_program_gives_the_scores_of_a_cpus(causal, monkeypatch):
    expected = syntaxjax.score_sentences(causal, SENTENCES)
    monkeypatch.setattr(packed_scores, "on_cpu", lambda: False)
    monkeypatch.setattr(questions, "_compiled", lambda f: jax.jit(partial(f), static_argnums=0))
    assert syntaxjax.score_sentences(causal, SENTENCES) == pytest.approx(expected, rel=1e-6)


class Accelerator:
    """Notes the batches that it is given, and runs nothing."""

    def __init__(self):
        self.segments = []

    def __call__(self, architecture, params, batch):
        self.segments.append(batch["segments"])
        return np.zeros(batch.get("labels", batch["tokens"]).shape)

    @property
    def filled(self):
        return sum(map(np.count_nonzero, self.segments)) / sum(map(np.size, self.segments))

    @property
    def shapes(self):
        return {segments.shape for segments in self.segments}


@pytest.fixture(params=[1, 8])
def accelerator(request, monkeypatch):
    accelerator = Accelerator()
    for module in (batches, questions):
        monkeypatch.setattr(module, "on_cpu", lambda: False)
    monkeypatch.setattr(batches, "_devices", lambda model: jax.devices()[:1] * request.param)
    monkeypatch.setattr(jax, "device_put", lambda arrays, sharding: arrays)
    monkeypatch.setattr(questions, "_compiled", lambda score: accelerator)
    return accelerator


def random_pairs(count):
    random, words = np.random.default_rng(0), " ".join(SENTENCES).split()
    starts = [" ".join(random.choice(words, random.integers(2, 7))) for _ in range(count)]
    return [(f"{start} sleep.", f"{start} sleeps.") for start in starts]


@pytest.mark.parametrize(("kind", "pairs"), [("causal", 670), ("causal", 3000), ("masked", 200)])
def test_batches_of_pairs_are_full(kind, pairs, request, accelerator):
    syntaxjax.minimal_pairs(request.getfixturevalue(kind), random_pairs(pairs))
    assert accelerator.filled > 0.75 and len(accelerator.shapes) <= 3


@pytest.mark.parametrize("count", [200, 5000])
def test_batches_with_one_sentence_in_a_row_are_full(masked, accelerator, count):
    lengths = np.random.default_rng(0).gamma(3, 7, count).astype(int).clip(1, 64)
    rows = enumerate({"tokens": np.ones(length, int)} for length in lengths)
    keys = [key for key, _ in batches.map_rows(accelerator, masked, rows)]
    assert sorted(keys) == list(range(count))
    assert accelerator.filled > 0.7 and len(accelerator.shapes) <= 7
