import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from syntaxjax.corpus.sentence import Word
from syntaxjax.step.even_layout import EvenLayout
from syntaxjax.step.examples import ExampleMaker, TreeSource, corrupt
from syntaxjax.step.packing import BatchLayout, Example
from syntaxjax.step.transformations import RuleSpace

MIA = [
    Word("Mia", 0, 0, "Mia", "", 2, "nsubj"),
    Word("fed", 0, 0, "feed", "", 0, "root"),
    Word("a", 0, 0, "a", "", 4, "det"),
    Word("cat", 0, 0, "cat", "", 2, "obj"),
]


def test_the_sampler_has_the_mean_size_that_its_definition_gives():
    space, generator = RuleSpace(tuple(f"r{i}" for i in range(40))), np.random.default_rng(0)
    draws = [space.draw(space.relations[:6], generator) for _ in range(6000)]
    # Each of the n2 draws from all 40 is new with probability 1 - n1 / 40.
    expected = np.mean([n1 + (20 - n1) / 2 * (1 - n1 / 40) for n1 in range(1, 7)])
    sizes = list(map(len, draws))
    assert np.mean(sizes) == pytest.approx(expected, abs=4 * np.std(sizes) / 6000**0.5)
    assert (min(sizes), max(sizes)) == (1, 20)
    assert all(rules.keys() & set(space.relations[:6]) for rules in draws)
    operations = collections.Counter(op for rules in draws for op in rules.values())
    np.testing.assert_allclose([*operations.values()], [sum(sizes) / 14] * 14, rtol=0.06)


def test_a_prefix_is_sorted_by_relation_and_filled():
    space = RuleSpace(("det", "obj"), max_rules=3)
    rules = map(space.rule_of, space.prefix({"obj": "rev", "det": "bracket-1"}))
    assert list(rules) == [("det", "bracket-1"), ("obj", "rev"), ("", "concat-deprel")]


def test_the_baselines_examples_and_the_limits(step):
    def made(objective, rules, *limits):
        return ExampleMaker(step.tokenizer, RuleSpace(()), objective, *limits).make(MIA, rules)

    def words(ids):
        return " ".join(step.tokenizer.decode(ids[:-1]).split())

    parse = made("parse", {}).example
    assert words(parse.source).startswith("<extra_id_97>")
    assert words(parse.target) == "( fed nsubj Mia obj ( cat det a ) )"
    simple = made("simple", dict.fromkeys(["nsubj", "det", "obj"], "bracket-full")).example
    assert words(simple.source).startswith("<extra_id_87>")
    assert words(simple.target) == "fed ( nsubj Mia , obj cat ( det a ) )"
    source, target = len(parse.source) - 2, len(parse.target) - 1
    assert made("parse", {}, source, target).example == parse
    assert made("parse", {}, source - 1, target) == "source_too_long"
    assert made("parse", {}, source, target - 1) == "target_too_long"


def test_examples_follow_from_seed_and_step_and_never_use_held_out_sentences(step):
    def source(seed):
        maker = step.objective.example_maker(step.tokenizer, step.t5.relations, 16)
        return TreeSource(step.run.dataset(), maker, 50, seed, step.objective.held_out_examples)

    first, again, other = source(0), source(0), source(1)
    assert first.examples(3) == again.examples(3) != other.examples(3)
    assert first.splits == other.splits
    sources = {
        name: {tuple(e.example.source) for e in split} for name, split in first.splits.items()
    }
    epoch = [first.examples(n) for n in range(len(first.sentences) // 50 + 1)]
    assert all(len(examples) + dropped == 50 for examples, dropped in epoch)
    trained = {tuple(e.source) for examples, _ in epoch for e in examples}
    assert not trained & (sources["dev"] | sources["test"])
    assert trained & sources["easy_dev"]


@given(st.integers(0, 1000))
def test_span_corruption_has_t5s_sizes_and_loses_nothing(seed):
    tokens, sentinels = list(range(80)), [-1, -2, -3, -4, -5]
    source, target, *_ = corrupt(tokens, sentinels, 99, np.random.default_rng(seed))
    assert (len(source), len(target), source[0]) == (73, 17, 0)
    spans = np.split(target[:-1], np.flatnonzero(np.array(target) < 0))[1:]
    assert min(map(len, spans)) > 1
    assert [t for s in source[:-1] for t in (spans[-s - 1][1:] if s < 0 else [s])] == tokens


TOKENS = st.lists(st.integers(1, 50), min_size=1, max_size=20)
EXAMPLES = st.builds(Example, TOKENS, TOKENS, st.lists(st.integers(0, 9), max_size=3))


@given(st.lists(EXAMPLES, min_size=1, max_size=30), st.integers(1, 12), st.integers(0, 3))
def test_packing_keeps_every_example_whole(examples, batch_size, devices):
    layout, found = BatchLayout.fitted(examples, batch_size), {}
    if devices:
        layout = EvenLayout(batch_size, 2 * devices, 23, 20, devices, accumulate=1)
    for rows in layout.held_out_batches(examples, 0):
        for index in np.unique(rows["example_ids"][rows["labels"] >= 0]):
            row, at = np.nonzero(rows["example_ids"] == index)
            own = rows["segments"][row[0]] == rows["target_segments"][row[0], at[0]]
            tokens, prefix = rows["tokens"][row[0], own], rows["prefix"][row[0], own]
            parts = tokens[prefix < 0], rows["labels"][row, at], prefix[prefix >= 0]
            assert index not in found
            assert rows["target_tokens"][row, at].tolist() == [0, *parts[1][:-1]]
            found[index] = Example(*(part.tolist() for part in parts))
    assert found == dict(enumerate(examples))
