"""The probes that tell syntax from position, on models and states whose answers are known."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
import scipy.sparse.csgraph
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from support import write

import syntaxjax
from syntaxjax.inference.hidden_states import WordStates
from syntaxjax.models.networks import network_class
from syntaxjax.probes.representations import fitting
from syntaxjax.probes.representations.structural import score_tree, spanning_trees

OFFSETS, SHARES = [1, -2, 3, -1], [0.5, 0.3, 0.15, 0.05]


def treebank(path, trees):
    """Each tree is a list of (form, tag, head, relation)."""
    line = "{}\t{}\t_\t{}\t_\t_\t{}\t{}\t_\t_\n".format
    return write(path, "\n".join("".join(line(n, *w) for n, w in enumerate(t, 1)) for t in trees))


def test_a_purely_positional_model_scores_at_its_floor(masked, tmp_path):
    offsets, trees = np.random.default_rng(0).choice(OFFSETS, 200, p=SHARES), []
    for offset in offsets:  # one scored arc in each sentence, from word 5
        root = 5 + offset
        words = [(form, "PUNCT", root, "punct") for form in ("the", "a") * 5]
        words[4], words[root - 1] = ("the", "NOUN", root, "obj"), ("a", "VERB", 0, "root")
        words[9] = (str(len(trees)), *words[9][1:])  # no two are copies
        trees.append(words)
    architecture = masked.architecture.replace(positions="relative", layers=1, heads=4)
    params = jax.device_get(
        network_class(architecture).initial_params(architecture, jax.random.key(0))
    )
    bias = np.full((32, 4), -1e4, np.float32)
    bias[0] = -5e3  # a head whose target is past the end attends to its own word
    bias[[abs(each) + 16 * (each > 0) for each in OFFSETS], range(4)] = 0
    params["body"]["position_bias"]["embedding"] = bias
    model = dataclasses.replace(masked, architecture=architecture, params=params)

    result = syntaxjax.uas_beyond_offsets(model, treebank(tmp_path / "trees.conllu", trees))
    hard = offsets[offsets != OFFSETS[0]]
    assert result["beyond"] == result["offset_floor"] == result["shuffled"] == np.mean(hard == -2)
    assert result["all_arcs_uas"] == result["all_arcs_floor"] == np.mean(offsets == 1)
    by_length = {name: (row["arcs"], row["beyond"]) for name, row in result["by_length"].items()}
    assert by_length == {
        "1": (sum(hard == -1), 0),
        "2": (sum(hard == -2), 1),
        "3": (sum(hard == 3), 0),
    }

    # The even sentences have -2 for their second offset and the odd ones 3, so each misleads.
    order = [1, 1, 1, 1, -2, 3] * 5
    unused = {offset: iter(np.flatnonzero(offsets == offset)) for offset in OFFSETS}
    misleading = [trees[next(unused[offset])] for offset in order]
    result = syntaxjax.uas_beyond_offsets(model, treebank(tmp_path / "b.conllu", misleading))
    assert (result["arcs"], result["beyond"]) == (10, 0)
    doubled = [tree for tree in misleading for _ in range(2)]  # a copy must not choose for its twin
    result = syntaxjax.uas_beyond_offsets(model, treebank(tmp_path / "c.conllu", doubled))
    assert (result["arcs"], result["beyond"]) == (20, 0)


def test_the_copies_of_a_sentence_stay_in_one_split(masked, tmp_path):
    trees = [[("the", "DET", 2, "det"), (str(n), "NOUN", 0, "root")] for n in range(24)]

    def texts(trees):
        file = treebank(tmp_path / f"{len(trees)}.conllu", trees)
        with fitting.Splits(masked, file, None, None, None, "utf-8").states(masked) as states:
            parts = states.train, states.validation, states.test
            return [sorted(int(sentence.forms[1]) for sentence in part) for part in parts]

    once = texts(trees)
    assert once[1:] == [[0, 20], list(range(1, 24, 2))]
    assert texts([tree for tree in trees for _ in range(2)]) == [sorted(2 * part) for part in once]


def test_a_causal_model_says_which_arcs_it_can_show(causal):
    result = syntaxjax.uas_beyond_offsets(causal, limit=40, control=False)
    assert "only from its later word" in result["arcs_seen"]
    for row in (result, *result["by_side"].values(), *result["relations"].values()):
        assert not row["arcs"] or row["beyond"] <= row["visible"]
    assert result["visible"] < 1
    assert result["all_arcs"] == syntaxjax.attention_uas(causal, limit=40)["words"]


@given(st.integers(2, 9), st.integers(0, 1000))
def test_the_spanning_trees_are_scipys(words, seed):
    points = np.random.default_rng(seed).normal(size=(3, words, 1, 4))
    distances = np.square(points - points.swapaxes(1, 2)).sum(-1)
    for edges, matrix in zip(spanning_trees(distances), distances, strict=True):
        theirs = np.argwhere(scipy.sparse.csgraph.minimum_spanning_tree(matrix).toarray())
        assert sorted(map(sorted, edges.tolist())) == sorted(map(sorted, theirs.tolist()))


def sentence_with(heads, hidden=None, forms=None, tags=None, is_punctuation=None):
    count, heads = len(heads), np.array(heads)
    distances = scipy.sparse.csgraph.shortest_path(
        heads[:, None] == np.arange(count), directed=False
    )
    forms, tags = forms or ["w"] * count, tags or ["X"] * count
    is_punctuation = np.array(is_punctuation or [False] * count)
    return WordStates(forms, tags, tags, heads, distances.astype(int), hidden, None, is_punctuation)


def test_a_chain_is_scored_without_punctuation():
    sentence = sentence_with([1, 3, 3, -1, 5, 3], is_punctuation=[False, False, True, *[False] * 3])
    at = np.arange(6.0)
    scores = score_tree(sentence, np.abs(at[:, None] - at)[None], at[None])
    assert (scores.arcs, scores.arcs_found[0], scores.root_found[0]) == (4, 3, False)
    by_word = [
        scipy.stats.spearmanr(abs(at - n), row)[0] for n, row in enumerate(sentence.distances)
    ]
    assert scores.distance_spearman[0] == pytest.approx(np.mean(by_word))
    assert scores.depth_spearman[0] == pytest.approx(
        scipy.stats.spearmanr(at, [2, 1, 1, 0, 2, 1])[0]
    )


@pytest.fixture
def planted(monkeypatch):
    """Layer 0 has the word's type, layer 1 its tree, and layer 2 a tag that is not the type's."""

    def numbered_states(model, text):
        random = np.random.default_rng(0)
        for number, _ in enumerate(text.sentences()):
            order, heads, hidden = random.permutation(8), np.full(8, -1), np.zeros((3, 8, 16))
            for place, word in enumerate(order[1:], 1):  # each arc is a step along its own axis
                heads[word] = order[random.integers(place)]
                hidden[1, word] = hidden[1, heads[word]] + np.eye(16)[word]
            hidden[1, :, -1] = np.arange(8) == order[0]
            types, tags = random.integers(16, size=8), random.integers(4, size=8)
            hidden[0], hidden[2] = np.eye(16)[types], np.eye(16)[tags]
            hidden += random.normal(0, 0.01, hidden.shape)
            names = [list(map(str, each)) for each in (types, tags)]
            yield number, sentence_with(heads, hidden.astype(np.float32), *names)

    monkeypatch.setattr(fitting, "numbered_states", numbered_states)


def test_the_structural_probe_finds_a_planted_tree_in_its_layer_alone(masked, planted):
    result = syntaxjax.structural_probe(masked, train_limit=400, limit=100, control=False)
    assert result["layer"] == 1
    assert min(result["uuas"], result["distance_spearman"]) > 0.95
    assert result["interval"][0] <= result["uuas"] <= result["interval"][1]
    for uuas in (
        result["chain_uuas"],
        result["per_layer"][0]["uuas"],
        result["per_layer"][2]["uuas"],
    ):
        assert uuas == pytest.approx(2 / 8, abs=0.06)  # any 7 of 28 edges
    assert result["root_accuracy"] > 0.9 > 0.3 > result["chain_root_accuracy"]


def test_selectivity_tells_a_label_from_a_memorised_word(masked, planted):
    result = syntaxjax.linear_probes(masked, train_limit=400, limit=100)
    of_types, _, of_tags = result["per_layer"]
    assert (result["tag_layer"], of_tags["tag_accuracy"], of_types["tag_control_accuracy"]) == (
        2,
        1,
        1,
    )
    assert of_types["tag_accuracy"] == pytest.approx(0.25, abs=0.06)
    assert result["tag_word_floor"] == pytest.approx(0.25, abs=0.06)
    assert result["tag_selectivity"] == 1 - result["tag_control_accuracy"] > 0.5


def test_a_probe_is_never_fitted_on_the_sentences_that_it_scores(masked, synthetic, planted):
    splits = fitting.Splits(masked, synthetic[1], 24, None, None, "utf-8")
    with splits.states(masked) as states:
        parts = [
            {s.hidden.tobytes() for s in x} for x in (states.train, states.validation, states.test)
        ]
    assert list(map(len, parts)) == [10, 2, 12]
    assert not any(a & b for a, b in itertools.combinations(parts, 2))
    with pytest.raises(syntaxjax.UserError, match="--train names a file of --data"):
        syntaxjax.structural_probe(masked, synthetic[1], train=synthetic[1])
