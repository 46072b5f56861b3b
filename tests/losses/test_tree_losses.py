"""The parent head, tree planting, the tag head and TreeReg, against loops over words."""

import itertools
import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csgraph
from scipy.special import log_softmax, softmax
from support import task_for

import syntaxjax
from syntaxjax.losses.base import ANNOTATIONS, Words
from syntaxjax.losses.parent_head import ParentHead
from syntaxjax.losses.tag_head import TagHead
from syntaxjax.losses.tree_planting import TreePlanting
from syntaxjax.losses.treereg import TreeReg, brackets

LENGTH, WIDTH = 24, 8
# Each sentence's parents, counted from 0 with -1 for the root, and its words' numbers of pieces.
FIRST = [1, 2, -1, 5, 5, 2, 2], [1, 2, 1, 1, 3, 1, 1]
SECOND = [-1, 2, 0, 2, 3], [2, 1, 1, 1, 2]
ROWS, CAUSAL = [[FIRST, SECOND], [SECOND, ([-1], [2]), FIRST]], np.array([0, 1])


def packed(rows):
    """A batch, and each sentence as its row, its parents and its words' positions."""
    batch = {name: np.full((len(rows), LENGTH), -1) for name in ("word_ids", "tags")}
    batch |= {name: np.zeros((len(rows), LENGTH), int) for name in ("parents", "roots")}
    sentences = []
    for row, own in enumerate(rows):
        at = 0
        for parents, pieces in own:
            ends = at + 1 + np.cumsum(pieces)  # after a start token
            words = [list(range(end - size, end)) for end, size in zip(ends, pieces, strict=True)]
            for number, (word, parent) in enumerate(zip(words, parents, strict=True)):
                batch["word_ids"][row, word] = word[0]
                batch["parents"][row, word[0]] = 0 if parent < 0 else words[parent][0] + 1
                batch["roots"][row, word[0]] = parent < 0
                batch["tags"][row, word[0]] = number % 3
            sentences.append((row, parents, words))
            at = ends[-1]
    return batch, sentences


BATCH, SENTENCES = packed(ROWS)
KERNEL, BIAS = np.random.default_rng(1).normal(size=(WIDTH, 3)), np.array([0.3, -0.2, 0.1])


def distances_in(parents):
    arcs = np.equal.outer(parents, range(len(parents)))
    return csgraph.shortest_path(arcs, directed=False, unweighted=True)


def parent_head(attention):
    losses = []
    for row, parents, words in SENTENCES:
        for word, parent in enumerate(parents):
            if parent >= 0 and not (CAUSAL[row] and parent > word):
                for head in attention[row]:
                    losses.append(-np.log(head[np.ix_(words[word], words[parent])].sum(1).mean()))
    return np.mean(losses)


def tree_planting(attention):
    losses = []
    for row, parents, words in SENTENCES:
        for word, head in itertools.product(range(len(words)), attention[row]):
            seen = [n for n in range(word if CAUSAL[row] else len(words)) if n != word]
            if seen:
                queries = np.array(words[word]) - CAUSAL[row]
                given = np.array([head[np.ix_(queries, words[n])].sum() for n in seen])
                target = softmax(-distances_in(parents)[word, seen])
                losses.append(np.sum(target * np.log(target / (given / given.sum()))))
    return np.mean(losses)


def tag_head(hidden):
    losses = []
    for row, _, words in SENTENCES:
        for number, word in enumerate(words):
            state = hidden[row, word].mean(axis=0)
            scores = state / np.sqrt(np.mean(state**2)) @ KERNEL + BIAS
            losses.append(-log_softmax(scores)[number % 3])
    return np.mean(losses)


def constituents(parents):
    """(first word, first word of the right half, last word) of a projective tree, bottom-up."""
    found = []

    def span_of(head):
        first = last = head
        for child in (n for n in range(head + 1, len(parents)) if parents[n] == head):
            start, last = span_of(child)
            found.append((first, start, last))
        for child in (n for n in reversed(range(head)) if parents[n] == head):
            middle, first = first, span_of(child)[0]
            found.append((first, middle, last))
        return first, last

    span_of(parents.index(-1))
    return found


def treereg(hidden):
    means = []
    for row, parents, words in SENTENCES:

        def o(a, b, states=hidden[row, :, : WIDTH // 2], first=words[0][0], last=words[-1][-1]):
            if a < first or b > last:
                return 0
            unit = states[a] / np.linalg.norm(states[a])
            return np.linalg.norm(states[b] - states[b] @ unit * unit)

        losses = []
        for first, middle, last in constituents(parents):
            i, j = words[first][0], words[last][-1]
            ends = [word[-1] for word in words[first:last]]
            scores = [o(i - 1, k) + o(k, k + 1) + o(k, j) + o(j, j + 1) for k in ends]
            losses += [-log_softmax(scores)[middle - first - 1]] if len(ends) > 1 else []
        means += [np.mean(losses)] if losses else []
    return np.mean(means)


@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        (ParentHead(), parent_head),
        (TreePlanting(), tree_planting),
        (TagHead(), tag_head),
        (TreeReg(share=0.5), treereg),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_value_and_gradient(loss, reference):
    loss.context = SimpleNamespace(share_with_brackets=0)
    random, reads = np.random.default_rng(0), loss.reads()
    x = random.normal(size=(2, LENGTH, WIDTH))
    if reads.attention:
        x = softmax(random.normal(size=(2, 2, LENGTH, LENGTH)), axis=3)

    def ours(x):
        batch = jax.tree.map(jax.numpy.asarray, BATCH | {"causal": CAUSAL})
        words = Words(batch, reads.words)
        attention = {block: loss.reduce_attention(x, words) for block in reads.attention}
        hidden = dict.fromkeys(reads.hidden, x)
        seen = SimpleNamespace(batch=batch, words=words, attention=attention, hidden=hidden)
        term = loss.terms({"kernel": KERNEL, "bias": BIAS}, seen)
        return term.total / term.divisor

    value, gradient = jax.jit(jax.value_and_grad(ours))(x)
    assert value == pytest.approx(reference(x), rel=1e-5)
    for step in 1e-6 * x * random.normal(size=(5, *x.shape)):
        expected = (reference(x + step) - reference(x - step)) / 2
        assert np.vdot(gradient, step) == pytest.approx(expected, rel=1e-3, abs=1e-12)


def test_the_functions_also_take_words_that_are_numbered_one_by_one():
    """As a Hugging Face tokenizer numbers them, with a column of annotation for each word."""
    word_ids, distances = np.full((2, LENGTH), -1), np.full((2, 14, 14), -1)
    parents, tags = np.full((2, 2, 14), -1)
    for row, heads, words in SENTENCES:
        first = word_ids[row].max() + 1
        own = slice(first, first + len(words))
        for number, pieces in enumerate(words, first):
            word_ids[row, pieces] = number
        parents[row, own] = [0 if head < 0 else first + head + 1 for head in heads]
        tags[row, own], distances[row, own, own] = np.arange(len(words)) % 3, distances_in(heads)

    @jax.jit
    def losses(attention, hidden):
        return [
            syntaxjax.parent_head_loss(attention, word_ids, parents, CAUSAL).mean(),
            syntaxjax.tree_planting_loss(attention, word_ids, distances, CAUSAL).mean(),
            syntaxjax.tag_head_loss(hidden, word_ids, tags, KERNEL, BIAS).mean(),
        ]

    random = np.random.default_rng(0)
    attention = softmax(random.normal(size=(2, 2, LENGTH, LENGTH)), axis=3)
    hidden = random.normal(size=(2, LENGTH, WIDTH))
    expected = parent_head(attention), tree_planting(attention), tag_head(hidden)
    np.testing.assert_allclose(losses(attention, hidden), expected, rtol=1e-5)


def test_no_loss_gathers_or_scatters_a_map_of_token_pairs(dataset):
    losses = ("attention_penalty", "parent_head", "tree_planting", "tag_head", "treereg")
    keys = {f"{name}.weight": 1.0 for name in losses} | {"parent_head.heads": 2}
    task = task_for(dataset, keys | {"data.sequence_length": 40}, "causal:tiny")
    batch, scheduled = task.pipeline.batch(0), task.losses.schedule(4, 0)

    def loss(params, batch):
        return sum(
            term.total for term in task.loss_terms(params, batch, 0, None, scheduled).values()
        )

    params = jax.eval_shape(task.initial_params, jax.random.key(0))
    traced = jax.jit(jax.value_and_grad(loss)).trace(params, batch)
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        operands = re.findall(r'"stablehlo\.(?:gather|scatter)".*? : \(tensor<(\w+)>', text, re.S)
        assert operands  # those of the embeddings
        assert not [shape for shape in operands if "40x40" in shape]


@st.composite
def trees(draw):
    order = draw(st.permutations(range(draw(st.integers(1, 11)))))
    parents = [-1] * len(order)
    for place, word in enumerate(order[1:]):
        parents[word] = order[draw(st.integers(0, place))]
    return parents


@jax.jit
def brackets_of(batch):
    words = Words(batch, ANNOTATIONS)
    return brackets(words.ids, words.depths, words.distances)


def is_projective(parents):
    arcs = [sorted((word, parent)) for word, parent in enumerate(parents)]
    return not any(a < c < b < d for (a, b), (c, d) in itertools.permutations(arcs, 2))


@given(trees())
def test_brackets_form_a_binary_tree_and_follow_the_rule(parents):
    batch, _ = packed([[(parents, [2] * len(parents))]])
    tree = jax.device_get(brackets_of(batch))
    found = [
        ((tree.start[0, at] - 1) // 2, (at - 1) // 2, (tree.end[0, at] - 2) // 2)
        for at in np.flatnonzero(tree.is_split)
    ]
    spans = {(first, last) for first, _, last in found} | {(n, n) for n in range(len(parents))}
    assert len(spans) == 2 * len(parents) - 1 and (0, len(parents) - 1) in spans
    assert all({(a, middle - 1), (middle, b)} <= spans for a, middle, b in found)
    if is_projective(parents):
        assert sorted(found) == sorted(constituents(parents))
