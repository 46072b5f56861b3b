import pytest
from hypothesis import given
from hypothesis import strategies as st

from syntaxjax.step import metrics
from syntaxjax.step.metrics import Malformed, canonical_cogs, canonical_funql

GOLD = "eat ( agent = * girl , theme = cake ( nmod . on = * table ) )"
ARITIES = {"_to": 1, "_from": 1, "_equals": 2}


@pytest.mark.parametrize(
    ("prediction", "tree", "as_set", "string"),
    [
        (GOLD, 1, 1, 1),
        (GOLD[:-4], 1, 1, 1),
        ("eat ( theme = cake ( nmod. on = * table ), agent = * girl )", 1, 1, 0),
        (GOLD.replace("agent = * girl", "agent = * girl , agent = * girl"), 0, 1, 0),
        (GOLD.replace("* girl", "girl"), 0, 0, 0),
        (GOLD.replace(". on", ". in"), 0, 0, 0),
        (GOLD + " more", 0, 0, 0),
        (GOLD + " )", 0, 0, 0),
        ("", 0, 0, 0),
        ("a ( b = " * 100_000, 0, 0, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_cogs_matches(prediction, tree, as_set, string):
    assert list(metrics.cogs_scores([prediction], [GOLD]).values()) == [tree, as_set, string]


NAMES = st.sampled_from(["cat", "* cat", "Emma", "?"])
ROLES = st.sampled_from(["agent", "nmod . on", "nmod . in"])
TREES = st.recursive(
    st.tuples(NAMES, st.just([])),
    lambda inner: st.tuples(NAMES, st.lists(st.tuples(ROLES, inner), min_size=1, max_size=3)),
    max_leaves=6,
)


def spelled(tree, random=None):
    arguments = [f"{role} = {spelled(child, random)}" for role, child in tree[1]]
    if random:
        random.shuffle(arguments)
    return f"{tree[0]} ( {' , '.join(arguments)} )" if arguments else tree[0]


def unordered(tree):
    return tree[0], sorted((role, unordered(child)) for role, child in tree[1])


@given(TREES, TREES, st.randoms())
def test_forms_match_exactly_when_their_unordered_trees_do(first, second, random):
    assert canonical_cogs(spelled(first, random)) == canonical_cogs(spelled(first))
    same = canonical_cogs(spelled(first)) == canonical_cogs(spelled(second))
    assert same == (unordered(first) == unordered(second))


@given(st.lists(st.sampled_from([*"(),=*.a", "_to", "or"])).map(" ".join))
def test_any_text_parses_or_is_malformed(text):
    try:
        canonical = canonical_cogs(text)
    except Malformed:
        assert metrics.cogs_scores([text + " )"], [GOLD])["tree_match"] == 0
    else:
        assert canonical_cogs(canonical) == canonical
    assert metrics.funql_scores(ARITIES, [text], ["b"])["tree_match"] == 0


def test_deep_nesting_is_refused_by_name():
    assert canonical_cogs("a ( b = " * 200 + "c" + " )" * 200).count("(") == 200
    with pytest.raises(Malformed, match="deeper than 200"):
        canonical_cogs("a ( b = " * 201 + "c" + " )" * 201)
    with pytest.raises(Malformed, match="deeper than 200"):
        canonical_funql("_to " * 201 + "a", ARITIES)


@pytest.mark.parametrize(
    ("prediction", "gold", "right"),
    [
        ("_to ( or b ( intersection _to d c ) )", "_to ( or ( intersection c _to d ) b )", 1),
        ("( intersection _to a _from b )", "( intersection _from a _to b )", 0),
        ("_equals a b", "_equals b a", 0),
        ("( list a b )", "( list b a )", 0),
        ("_equals a", "_equals a b", 0),
        ("_to a b", "_to a", 0),
    ],
)
def test_funql_ignores_order_under_two_symbols_only(prediction, gold, right):
    assert metrics.funql_scores(ARITIES, [prediction], [gold])["tree_match"] == right


def test_chunks_are_counted_as_multisets_over_the_corpus():
    gold = ["( NP a ) ( NP a ) ( VP b ) .", "( NP The c )"]
    predicted = ["( NP a ) ( ) ( X ( VP b )", "( np the c )"]
    expected = {"exact_match": 0, "precision": 1, "recall": 3 / 4, "f1": 6 / 7}
    assert metrics.chunk_scores(predicted, gold) == pytest.approx(expected)


def test_text_scores_by_hand():
    scores = metrics.text_scores(["a b c d e", "f g h i"], ["a b c d x", "f g h i"])
    bleu = 100 * (8 / 9 * 6 / 7 * 4 / 5 * 2 / 3) ** 0.25
    assert [scores[k] for k in ("exact_match", "bleu", "ter")] == pytest.approx(
        [0.5, bleu, 100 / 9]
    )
    assert list(metrics.edit_scores(["kitten", "a"], ["sitting", "a"]).values()) == [
        0.5,
        1.5,
        3 / 14,
    ]
