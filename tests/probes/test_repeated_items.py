"""A copy of an item is no new evidence, and nothing is chosen on what is scored."""

import shutil

import pytest

import syntaxjax

PAIRS = [("the dog runs .", "the dog run ."), ("cats see .", "cats sees ."), ("a b", "b a")]


def test_repeated_pairs_are_left_out_together(causal):
    once, thrice = (syntaxjax.minimal_pairs(causal, pairs) for pairs in (PAIRS, PAIRS * 3))
    assert len(once["jackknife"]) == 3 and thrice["jackknife"] == pytest.approx(once["jackknife"])


def test_heads_are_not_chosen_on_a_copy_of_the_scored_trees(causal, synthetic, tmp_path):
    copy = shutil.copy(synthetic[1], tmp_path / "copy.conllu")
    with pytest.raises(syntaxjax.UserError, match="is also in --data"):
        syntaxjax.attention_uas(causal, synthetic[1], select_on=copy, control=False)
