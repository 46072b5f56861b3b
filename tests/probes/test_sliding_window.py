"""Word by word, a model reads as it was trained to: within its length, and a hybrid causally."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from support import SENTENCES, log_probabilities, surprisal_after, write

import syntaxjax
from syntaxjax.inference.regions import Regions, RegionScorer
from syntaxjax.objectives.hybrid import Hybrid
from syntaxjax.storage.records import read_records

LONG = " ".join(SENTENCES)
#: Of the text, that fit a window together with the special tokens.
ROOM = 16


def surprisals(model, tmp_path, text, **options):
    """Of each word, and where each word's tokens start."""
    syntaxjax.surprisal(model, text, items=tmp_path / "words.jsonl", **options)
    rows = read_records(tmp_path / "words.jsonl")
    return [row["surprisal"] for row in rows], np.cumsum([0] + [row["tokens"] for row in rows])[:-1]


def from_the_left(model, ids, token, begin):
    start = model.tokenizer.special("start")
    return -log_probabilities(model, [start, *ids[begin:token]])[-1, ids[token]]


def test_a_causal_window_moves_by_an_eighth_of_the_trained_length(causal, tmp_path):
    model = dataclasses.replace(causal, trained_length=1 + ROOM)
    ids = model.tokenizer.encode([LONG])[0].ids
    assert len(ids) > 2 * ROOM
    begins = [next(b for b in range(0, 99, ROOM // 8) if n < b + ROOM) for n in range(len(ids))]
    expected = [from_the_left(model, ids, token, begin) for token, begin in enumerate(begins)]
    found, starts = surprisals(model, tmp_path, [LONG])
    np.testing.assert_allclose(found, np.add.reduceat(expected, starts), atol=1e-4)
    # The same words, in lines that have the earlier lines as their context.
    in_context, _ = surprisals(model, tmp_path, LONG.split(maxsplit=2), context=9)
    np.testing.assert_allclose(in_context, found, atol=1e-4)


def test_past_the_trained_length_surprisals_still_add_up_to_the_score(model, tmp_path):
    model, text = dataclasses.replace(model, trained_length=ROOM), " ".join(SENTENCES[:2] * 2)
    assert len(model.tokenizer.encode([text])[0]) > 2 * ROOM
    (score,) = syntaxjax.score_sentences(model, [text])
    assert sum(surprisals(model, tmp_path, [text])[0]) == pytest.approx(-score, rel=1e-5)


def test_a_region_is_predicted_from_a_full_window(causal):
    model = dataclasses.replace(causal, trained_length=1 + ROOM)
    scorer = RegionScorer(model, None, incremental=True)
    ((_, (nats,)),) = scorer([(None, Regions.of_last_word(LONG, "zebras"))])
    ids = model.tokenizer.encode([f"{LONG} zebras"])[0].ids
    tokens = range(len(ids) - len(nats), len(ids))
    expected = [from_the_left(model, ids, token, token + 1 - ROOM) for token in tokens]
    np.testing.assert_allclose(nats, expected, atol=1e-4)
    assert scorer.summary()["contexts_shortened"] == 1


@pytest.mark.parametrize(
    ("kind", "options"),
    [("causal", {"trailing_space": True}), ("causal", {"incremental": True})]
    + [("masked", {"incremental": incremental}) for incremental in (False, True)],
)
def test_no_untrained_position_is_read(request, kind, options):
    model = dataclasses.replace(request.getfixturevalue(kind), trained_length=ROOM)
    late = ROOM + model.architecture.position_offset

    def with_other_late_positions(path, weights):
        is_table = "position" in jax.tree_util.keystr(path)
        return np.concatenate([weights[:late], weights[late:][::-1]]) if is_table else weights

    def nats(model):
        ((_, (values,)),) = RegionScorer(model, None, **options)([(0, Regions(LONG, [(0, 999)]))])
        return values

    params = jax.tree.map_with_path(with_other_late_positions, model.params)
    changed = dataclasses.replace(model, params=params)
    assert np.isfinite(nats(model)).all()
    np.testing.assert_array_equal(nats(changed), nats(model))
    longer = [nats(dataclasses.replace(x, trained_length=ROOM + 4)) for x in (model, changed)]
    assert not np.allclose(*longer)


def test_a_hybrid_is_read_causally_unless_a_scoring_is_named(causal, tmp_path):
    hybrid = dataclasses.replace(causal, objective=Hybrid())
    expected = surprisal_after(causal, "The", "dogs")
    for text in ("The dogs sleep.", "The dogs near the river"):
        assert surprisals(hybrid, tmp_path, [text])[0][1] == pytest.approx(expected, abs=1e-4)

    regions = [{"region_number": n, "content": x} for n, x in enumerate(["The", "dogs"], 1)]
    item = {"conditions": [{"condition_name": "a", "regions": regions}]}
    content = {"predictions": [f"(2;%a%) = {expected / np.log(2)}"], "items": [item]}
    suite = write(tmp_path / "suite.json", json.dumps(content))
    assert syntaxjax.syntaxgym(hybrid, suite, control=False)["accuracy"] == 1

    random = np.random.default_rng(0)
    columns = "subtlex_log10", "length", "context_length", "rtgopast"
    rows = [
        {"item": "The", "word": word} | dict(zip(columns, random.random(4), strict=True))
        for word in LONG.lower().split()
    ]
    gains = [syntaxjax.reading_times(model, rows)["gain"] for model in (hybrid, causal)]
    assert gains[0] == pytest.approx(gains[1], rel=1e-4)
