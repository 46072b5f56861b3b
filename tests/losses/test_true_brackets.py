"""TreeReg on constituency trees, from the file to the loss, and its control."""

import random
from types import SimpleNamespace

import jax
import nltk
import numpy as np
import pytest
from scipy.special import log_softmax
from support import pipeline_for, task_for, write

import syntaxjax
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.losses.base import Words

WORDS = ["the", "hen", "sang", "near", "us", "not", "was"]
KEYS = {"treereg.weight": 1, "smoothing.kind": "none", "attention_penalty.weight": 0}
KEYS |= {"data.sequence_length": 64, "data.context": "document"}
#: With the brackets that TreeReg's rule derives from its arcs.
ARCS = "1 Cats _ X _ _ 2 dep _ _\n2 sang _ X _ _ 0 root _ _\n3 us _ X _ _ 2 dep _ _\n"
OF_ARCS = "(S (NN Cats) (VP (NN sang) (NN us)))"


def random_tree(draws, size):
    if size == 1:
        return f"(NN {draws.choice(WORDS)})"
    cuts = sorted(draws.sample(range(1, size), min(size - 1, draws.choice([1, 1, 2, 3]))))
    sizes = np.diff([0, *cuts, size]).tolist()
    tree = f"(S {' '.join(random_tree(draws, size) for size in sizes)})"
    return f"(NP {tree})" if draws.random() < 0.2 else tree


def prepare(folder, trees, dataset, also=()):
    file = write(folder / "a.mrg", "\n".join(trees))
    syntaxjax.prepare([file, *also], folder / "data", dev=["Held out."], tokenizer=dataset)
    return folder / "data"


def whole_epoch(data, keys):
    rows = len(pipeline_for(data, KEYS | keys, "causal:tiny").rows)
    task = task_for(data, KEYS | keys | {"data.batch_size": rows}, "causal:tiny")
    return task, task.pipeline.batch(0)


def splits(tree, first=0):
    """(first word, first word of the right half, last word) of each node of a binary tree."""
    if isinstance(tree, str):
        return []
    if len(tree) == 1:
        return splits(tree[0], first)
    middle = first + len(tree[0].leaves())
    own = first, middle, first + len(tree.leaves()) - 1
    return [own, *splits(tree[0], first), *splits(tree[1], middle)]


def binary_splits(text):
    tree = nltk.Tree.fromstring(text)
    tree.chomsky_normal_form(factor="right")
    return splits(tree)


def sentence_loss(states, words, tree):
    """`words` has each word's positions among the `states`."""

    def o(a, b):
        if a < words[0][0]:
            return 0
        unit = states[a] / np.linalg.norm(states[a])
        return np.linalg.norm(states[b] - states[b] @ unit * unit)

    losses = []
    for first, middle, last in binary_splits(tree):
        i, j, ends = words[first][0], words[last][-1], [word[-1] for word in words[first:last]]
        if len(ends) > 1:
            scores = [o(i - 1, k) + o(k, k + 1) + o(k, j) for k in ends]
            losses.append(-log_softmax(scores)[middle - first - 1])
    return np.mean(losses)


@pytest.mark.parametrize("with_arcs", [False, True])
def test_the_loss_is_that_of_loops_over_nltks_binary_trees(dataset, tmp_path, with_arcs):
    draws = random.Random(0)
    trees = [random_tree(draws, size) for size in (4, 5, 6, 7, 8, 9, 5, 4)]
    also = [write(tmp_path / "b.conllu", ARCS.replace(" ", "\t"))] * with_arcs
    data = prepare(tmp_path, trees, dataset, also)
    task, batch = whole_epoch(data, {"treereg.share": 1})
    hidden = np.random.default_rng(0).normal(size=(*batch["tokens"].shape, 6))

    expected, tokenizer = [], Dataset(data).tokenizer
    for tree in trees + [OF_ARCS] * with_arcs:
        pieces = [e.ids for e in tokenizer.encode(nltk.Tree.fromstring(tree).leaves())]
        ids = np.concatenate(pieces)
        windows = np.lib.stride_tricks.sliding_window_view(batch["tokens"], len(ids), axis=1)
        ((row, start),) = np.argwhere((windows == ids).all(axis=2))
        words = np.split(start + np.arange(len(ids)), np.cumsum(list(map(len, pieces)))[:-1])
        expected.append(sentence_loss(hidden[row], words, tree))

    @jax.jit
    def ours(batch):
        words = Words(batch, task.losses.annotation)
        seen = SimpleNamespace(words=words, hidden={-2: hidden})
        return task.losses.by_name["treereg"].terms({}, seen)

    term = ours(batch)
    assert term.divisor == len(expected)
    assert term.total == pytest.approx(sum(expected), rel=1e-5)


def trees_in(batch):
    """The `shared_brackets` of each tree's words."""
    shared = batch["shared_brackets"][batch["shared_brackets"] >= 0]
    return [tree.tolist() for tree in np.split(shared, np.flatnonzero(shared == 0)[1:])]


def spans(shared, first=0):
    """Of the binary tree, as (first word, last word)."""
    if len(shared) < 2:
        return set()
    middle = 1 + int(np.argmin(shared[1:]))
    halves = spans(shared[:middle], first) | spans(shared[middle:], first + middle)
    return {(first, first + len(shared) - 1)} | halves


def test_a_split_sentence_and_a_word_without_a_piece_keep_the_other_brackets(dataset, tmp_path):
    forms = [("1", "the"), ("2-3", "du"), ("2", "de"), ("3", "le"), ("4", "hen"), ("5", "us")]
    rows = "".join(f"{number}\t{form}" + "\t_" * 8 + "\n" for number, form in forms)
    file = write(tmp_path / "b.conllu", f"# constituency = ((the de) ((le hen) us))\n{rows}")
    data = prepare(tmp_path, ["(S" + " (NN the)" * 70 + ")"], dataset, [file])
    found = trees_in(whole_epoch(data, {})[1])
    assert sorted(found) == sorted([[0, 2, 1, 2], [0] + [1] * 62, [0] + [1] * 6])


@pytest.fixture(scope="module", params=["one shape", "many shapes"])
def corpus(request, dataset, tmp_path_factory):
    draws = random.Random(1)
    trees = [random_tree(draws, draws.randint(3, 9)) for _ in range(300)]
    if request.param == "one shape":
        trees = ["(S (NP (DT the) (NN hen)) (VP (VB sang) (PP (IN near) (NN us))) (. .))"] * 300
    return prepare(tmp_path_factory.mktemp("brackets"), trees, dataset)


def test_wrong_brackets_are_wrong_and_as_deep_as_the_true_ones(corpus):
    true = trees_in(whole_epoch(corpus, {})[1])
    task, batch = whole_epoch(corpus, {"data.false_syntax": "wrong"})
    false, same, total = trees_in(batch), 0, 0
    for own, given in zip(true, false, strict=True):
        in_both = len(spans(own) & spans(given)) - 1  # any tree has the whole sentence
        assert 3 * in_both <= len(own) - 2
        same, total = same + in_both, total + len(own) - 2
    assert task.pipeline.unchanged_shares()["brackets"] == pytest.approx(same / total)
    assert len(set(map(tuple, false))) > 1

    def mean_span(trees):
        return np.mean([last - first for tree in trees for first, last in spans(tree)])

    assert mean_span(false) == pytest.approx(mean_span(true), rel=0.1)


def test_the_other_kinds_of_false_syntax(corpus):
    true, chains, dealt, tags = (
        trees_in(whole_epoch(corpus, {"data.false_syntax": kind, "tag_head.weight": 1})[1])
        for kind in ("none", "chains", "random_trees", "wrong_tags")
    )
    assert chains == [list(range(len(tree))) for tree in true]
    assert sorted(dealt) == sorted(true) and (dealt != true) == (len(set(map(tuple, true))) > 1)
    assert tags == true


@pytest.mark.parametrize("loss", ["tree_planting", "parent_head", "attention_penalty"])
def test_a_loss_that_needs_arcs_says_so(corpus, loss):
    with pytest.raises(syntaxjax.UserError, match=f"{loss} needs dependency arcs.*brackets alone"):
        task_for(corpus, KEYS | {f"{loss}.weight": 1})
