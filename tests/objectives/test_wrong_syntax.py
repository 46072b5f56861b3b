"""The control that a study gives is false on templated text too, and has the true statistics."""

import collections
import itertools
import random

import numpy as np
import pytest
from scipy.sparse.csgraph import shortest_path
from support import pipeline_for, task_for, write

import syntaxjax
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.readers.treebank import read_treebank
from syntaxjax.losses import treereg
from syntaxjax.losses.base import Words

CHOICES = {"DET": 6, "NOUN": 24, "AUX": 4, "VERB": 16, "PRON": 2, "PUNCT": 1}
#: Each word as its tag and its head.
ONE_SHAPE = ["DET2 NOUN3 VERB0 DET5 NOUN3 PUNCT3"]
QUESTIONS = [
    "DET2 NOUN7 PRON5 AUX5 VERB2 AUX7 VERB0 DET9 NOUN7 PUNCT7",
    "DET2 NOUN4 AUX4 VERB0 DET6 NOUN4 PRON9 AUX9 VERB6 PUNCT4",
    "AUX4 DET3 NOUN4 VERB0 DET6 NOUN4 PUNCT4",
    "DET2 NOUN4 AUX4 VERB0 DET6 NOUN4 PUNCT4",
]
KEYS = {"treereg.weight": 1, "tag_head.weight": 1, "data.sequence_length": 64}


def treebank(templates, label=""):
    draws, blocks = random.Random(0), []
    for template in draws.choices(templates, k=400):
        lines = [f"1\t{label}\t_\t_\t_\t_\t_\t_\t_\t_\n"] if label else []
        for position, word in enumerate(template.split(), 1 + bool(label)):
            tag, head = word[:-1], int(word[-1]) and int(word[-1]) + bool(label)
            form = tag.lower() + chr(97 + draws.randrange(CHOICES[tag]))
            lines.append(f"{position}\t{form}\t_\t{tag}\t_\t_\t{head}\t{tag.lower()}\t_\t_\n")
        blocks.append("".join(lines))
    return "\n".join(blocks)


@pytest.fixture(scope="module", params=["one shape", "questions", "speakers", "synthetic"])
def corpus(request, dataset, tmp_path_factory):
    if request.param == "synthetic":
        return dataset
    folder = tmp_path_factory.mktemp("templated")
    templates = ONE_SHAPE if request.param == "one shape" else QUESTIONS
    file = write(folder / "a.conllu", treebank(templates, "A:" * (request.param == "speakers")))
    syntaxjax.prepare(file, folder / "data", dev=["Held out."], vocab_size=600, workers=1)
    return folder / "data"


def epoch(dataset, kind, seed=0):
    keys = KEYS | {"data.false_syntax": kind, "seed": seed}
    rows = len(pipeline_for(dataset, keys, "llama:tiny").rows)
    pipeline = pipeline_for(dataset, keys | {"data.batch_size": rows}, "llama:tiny")
    return pipeline, pipeline.batch(0)


def trees_in(batch):
    """The heads of each sentence's parsed words, as in CoNLL-U."""
    for row, segments in enumerate(batch["segments"]):
        for segment in range(1, segments.max() + 1):
            in_tree = (batch["parents"][row] > 0) | (batch["roots"][row] > 0)
            at = np.flatnonzero((segments == segment) & in_tree).tolist()
            yield [at.index(p - 1) + 1 if p else 0 for p in batch["parents"][row, at]]


def arcs(heads):
    return [(word, head) for word, head in enumerate(heads, 1) if head]


def distances(heads):
    graph = np.zeros((len(heads) + 1,) * 2)
    graph[np.arange(1, len(graph)), heads] = 1
    return shortest_path(graph, directed=False)


def parts_of(heads):
    pairs, between = itertools.combinations(range(1, len(heads) + 1), 2), distances(heads)
    return {
        "arcs": set(enumerate(heads)),
        "undirected_arcs": set(map(frozenset, arcs(heads))),
        "distances": {(*pair, between[pair]) for pair in pairs},
    }


def statistics(trees):
    offsets = np.array([head - word for heads in trees for word, head in arcs(heads)])
    depth = np.mean([distances(heads)[0, 1:].mean() for heads in trees])
    return np.mean(offsets < 0), abs(offsets).mean(), depth


def test_at_most_a_third_is_unchanged_and_the_statistics_are_kept(corpus):
    (_, true_batch), (pipeline, false_batch) = epoch(corpus, "none"), epoch(corpus, "wrong")
    true, false = (list(trees_in(batch))[:400] for batch in (true_batch, false_batch))
    same, total = collections.Counter(), collections.Counter()
    for true_heads, heads in zip(true, false, strict=True):
        assert len(heads) == len(true_heads) and heads.count(0) == 1
        assert np.isfinite(distances(heads)).all()
        spans = [sorted(arc) for arc in enumerate(heads, 1)]
        assert not any(a < c < b < d for (a, b), (c, d) in itertools.permutations(spans, 2))
        false_parts = parts_of(heads)
        for name, parts in parts_of(true_heads).items():
            same[name] += len(parts & false_parts[name])
            total[name] += len(parts)
    for name in ("tags", "relations"):
        is_given = true_batch[name] >= 0
        assert ((false_batch[name] >= 0) == is_given).all()
        same[name] = np.sum((false_batch[name] == true_batch[name])[is_given])
        total[name] = is_given.sum()

    recorded = pipeline.unchanged_shares()
    for name in total:
        assert same[name] / total[name] <= 1 / 3, name
        assert recorded[name] == pytest.approx(same[name] / total[name], abs=0.03), name
    assert max(recorded.values()) <= 1 / 3
    (left, *others), (true_left, *true_others) = statistics(false), statistics(true)
    assert left == pytest.approx(true_left, abs=0.1)
    assert others == pytest.approx(true_others, rel=0.15)


@pytest.mark.parametrize("corpus", ["questions"], indirect=True)
@pytest.mark.parametrize("kind", ["wrong", "random"])
def test_the_recorded_share_of_brackets_is_that_of_treeregs(corpus, kind):
    def brackets(batch):
        words = Words(batch, ["depths", "distances"])
        tree = treereg.brackets(words.ids, words.depths, words.distances)
        is_split, start, end, sentence = map(np.asarray, tree)
        found = {(r, sentence[r, c], start[r, c], end[r, c]) for r, c in np.argwhere(is_split)}
        widest = {}
        for bracket in sorted(found, key=lambda bracket: bracket[3] - bracket[2]):
            widest[bracket[:2]] = bracket
        return found - set(widest.values())

    pipeline, batch = epoch(corpus, kind)
    true = brackets(epoch(corpus, "none")[1])
    share = len(true & brackets(batch)) / len(true)
    assert pipeline.unchanged_shares()["brackets"] == pytest.approx(share)
    assert (share <= 1 / 3) == (kind == "wrong")


def test_smoothing_spreads_little_over_tokens_that_are_truly_alike(corpus):
    task = task_for(corpus, {"data.false_syntax": "wrong_tags"})
    false, true = task.losses.by_name["smoothing"].context.pos_counts, Dataset(corpus).pos_counts
    totals = true.sum(axis=1)
    np.testing.assert_allclose(false.sum(axis=1), totals, rtol=1e-5)
    false, true = false[totals > 0], true[totals > 0].argmax(axis=1)
    profiles = false / np.linalg.norm(false, axis=1, keepdims=True)
    spread = np.exp((profiles @ profiles.T - 1) / 0.025) * (1 - np.eye(len(true)))
    alike = (spread * (true[:, None] == true)).sum(axis=1) / spread.sum(axis=1)
    assert np.average(alike, weights=totals[totals > 0]) <= 1 / 3


def test_flat_trees_lose_their_distances_and_all_the_relations_that_they_can(tmp_path):
    flat = "NOUN2 VERB0 NOUN2 NOUN2 NOUN2 NOUN2 NOUN2 PUNCT2"
    file = write(tmp_path / "a.conllu", treebank([flat]))
    syntaxjax.prepare(file, tmp_path / "data", dev=["Held out."], vocab_size=600, workers=1)
    pipeline, batch = epoch(tmp_path / "data", "wrong_trees")
    true = parts_of([int(word[-1]) for word in flat.split()])
    for heads in set(map(tuple, trees_in(batch))):
        for name, parts in parts_of(heads).items():
            assert len(parts & true[name]) <= len(parts) / 3, name
    # Six of the eight words have one relation, so four of them keep it in any order.
    assert pipeline.unchanged_shares()["relations"] == 4 / 8


def test_wrong_syntax_follows_from_the_seed(dataset):
    first, again, other = (sorted(trees_in(epoch(dataset, "wrong", n)[1])) for n in (0, 0, 1))
    assert first == again != other


def test_a_sentence_that_is_alone_in_its_length_gets_a_wrong_tree(dataset, tmp_path):
    file = write(tmp_path / "a.conllu", treebank(QUESTIONS[:1]).split("\n\n")[0])
    syntaxjax.prepare(file, tmp_path / "data", tokenizer=dataset, workers=1)
    (heads,) = trees_in(epoch(tmp_path / "data", "wrong_trees")[1])
    true = [word.head for word in next(read_treebank(file)).words]
    assert len(parts_of(heads)["undirected_arcs"] & parts_of(true)["undirected_arcs"]) <= 3
