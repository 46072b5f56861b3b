"""False annotation as a control, and the four tree losses in a run."""

import collections

import jax
import numpy as np
import pytest
from support import config_for, logged, pipeline_for, task_for

import syntaxjax
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.packing.false_syntax import permuted_by_frequency

FOUR = {f"{name}.weight": 0.5 for name in ("parent_head", "tree_planting", "tag_head", "treereg")}
WHOLE_SENTENCES = FOUR | {"data.sequence_length": 64, "data.batch_size": 1}


def epoch(dataset, kind, seed=0):
    keys = WHOLE_SENTENCES | {"data.false_syntax": kind, "seed": seed}
    rows = pipeline_for(dataset, keys, "llama:tiny").rows
    assert not rows.sentences_split
    return pipeline_for(dataset, keys | {"data.batch_size": len(rows)}, "llama:tiny").batch(0)


def sentences_in(batch):
    """Each as its tokens, its tree by word numbers with its relations, and its tags."""
    for row, segments in enumerate(batch["segments"]):
        for segment in range(1, segments.max() + 1):
            own = segments == segment
            at = np.flatnonzero(own & (batch["word_ids"][row] == np.arange(len(own)))).tolist()
            heads = [at.index(p - 1) + 1 if p else 0 for p in batch["parents"][row, at]]
            assert batch["roots"][row, at].tolist() == [head == 0 for head in heads]
            tree = tuple(heads), tuple(batch["relations"][row, at])
            yield tuple(batch["tokens"][row, own]), tree, tuple(batch["tags"][row, at])


@pytest.fixture(scope="module")
def true(dataset):
    return list(sentences_in(epoch(dataset, "none")))


def test_random_trees_are_the_corpus_own_on_other_sentences(dataset, true):
    false = list(sentences_in(epoch(dataset, "random_trees")))
    assert [(tokens, tags) for tokens, _, tags in false] == [(x, tags) for x, _, tags in true]
    lengths = collections.Counter(len(tags) for _, _, tags in true)
    ours, theirs = (
        sorted(tree for _, tree, tags in each if lengths[len(tags)] > 1) for each in (false, true)
    )
    assert ours == theirs
    long = [(a[1], b[1]) for a, b in zip(false, true, strict=True) if len(a[2]) > 8]
    assert np.mean([a == b for a, b in long]) < 0.2


def test_false_syntax_follows_from_the_seed(dataset):
    first, again, other = (sorted(sentences_in(epoch(dataset, "random", n))) for n in (0, 0, 1))
    assert first == again != other


def test_in_a_chain_each_word_hangs_on_the_one_before(dataset):
    for _, (heads, _), _ in sentences_in(epoch(dataset, "chains")):
        assert heads == tuple(range(len(heads)))


def test_permuted_tags_leave_the_trees_and_reach_smoothing(dataset, true):
    false = list(sentences_in(epoch(dataset, "permuted_tags")))
    assert [each[:2] for each in false] == [each[:2] for each in true]
    ours, theirs = (np.concatenate([each[2] for each in x]) for x in (false, true))
    assert set(ours) <= set(theirs) and np.mean(ours == theirs) < 0.5
    task = task_for(dataset, {"data.false_syntax": "permuted_tags"})
    counts, real = task.losses.by_name["smoothing"].context.pos_counts, Dataset(dataset).pos_counts
    np.testing.assert_allclose(counts.sum(axis=1), real.sum(axis=1), rtol=1e-5)
    assert np.mean((counts.argmax(1) == real.argmax(1))[real.any(axis=1)]) < 0.7


def test_types_swap_their_tags_with_others_of_like_frequency():
    totals = np.random.default_rng(0).permutation(41)
    donors = permuted_by_frequency(np.diag(totals), seed=0).argmax(axis=1)[totals > 0]
    assert sorted(totals[donors]) == list(range(1, 41))
    assert set(abs(totals[donors] - totals[totals > 0])) <= set(range(1, 8))


def test_an_arc_that_a_row_cuts_is_lost_and_not_misplaced(dataset):
    task = task_for(dataset, {"data.false_syntax": "chains", "data.sequence_length": 8})
    assert task.pipeline.rows.sentences_split
    for batch in map(task.pipeline.batch, range(20)):
        for row, at in zip(*np.nonzero(batch["word_ids"] == np.arange(8)), strict=True):
            assert batch["parents"][row, at] - 1 == batch["word_ids"][row, at - 1]


@pytest.mark.parametrize("keys", [{}, {"smoothing.kind": "syntactic"}], ids=str)
def test_a_control_that_would_be_its_arm_is_refused(dataset, tmp_path, keys):
    with pytest.raises(syntaxjax.UserError, match="would change nothing"):
        syntaxjax.train(config_for(dataset, keys | {"data.false_syntax": "chains"}), tmp_path)


def test_no_input_of_a_causal_row_reveals_a_later_word(dataset):
    """The hidden states that the losses read, as a function of all that a batch holds."""
    task = task_for(dataset, FOUR, "hybrid:tiny")
    params, batch, seen = (
        jax.jit(task.initial_params)(jax.random.key(0)),
        task.pipeline.batch(0),
        [],
    )
    loss = task.losses.by_name["treereg"]
    terms, loss.terms = loss.terms, lambda own, inputs: seen.append(inputs) or terms(own, inputs)

    @jax.jit
    def states(batch):
        task.loss_terms(params, batch, 0, None, task.losses.schedule(1, 0))
        return seen[-1].outputs.final[:, :4]

    other = task.pipeline.batch(1)
    changed = {name: other[name] for name in ("parents", "tags", "relations", "roots", "word_ids")}
    changed["tokens"] = np.hstack([batch["tokens"][:, :4], other["tokens"][:, 4:]])
    is_same = np.all(states(batch) == states(batch | changed), axis=(1, 2))
    assert is_same[batch["causal"] > 0].all() and not is_same[batch["causal"] == 0].all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlm:tiny", "llama:tiny", "hybrid:tiny"])
def test_the_four_losses_learn_true_syntax_better_than_false(dataset, tmp_path, name):
    keys = FOUR | {"train.steps": 200, "optimizer.learning_rate": 1e-2, "eval.every": 0}
    keys["optimizer.kind"] = "adamw"  # the same for all three
    for kind in ("none", "random"):
        config = config_for(dataset, keys | {"data.false_syntax": kind}, name)
        syntaxjax.train(config, tmp_path / kind)
    for loss in (key.partition(".")[0] for key in FOUR):
        real, false = (logged(tmp_path / kind, loss) for kind in ("none", "random"))
        assert np.mean(real[-40:]) < 0.9 * np.mean(real[:5]), loss
        assert loss == "tag_head" or np.mean(real[-40:]) < np.mean(false[-40:]), loss
    card = syntaxjax.export(tmp_path / "random", tmp_path / "model")[0] / "README.md"
    assert "This is a control" in card.read_text()
