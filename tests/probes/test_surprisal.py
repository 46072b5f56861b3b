"""Surprisal by word, continuations after a prefix, and the ways to normalise a pair's score."""

from pathlib import Path

import numpy as np
import pytest
import scipy.special
from support import SENTENCES, command, log_probabilities, surprisal_after, token_surprisals, write

import syntaxjax
from syntaxjax.eval_data.minimal_pairs.reader import PairFiles
from syntaxjax.eval_data.minimal_pairs.suites import BLIMP, part_of_suite
from syntaxjax.storage.records import read_records

CASES = Path(__file__).parents[1] / "cases" / "pairs"
TEXTS = [SENTENCES[1], SENTENCES[3], "The dogs sleep."]


def words_of(model, data, tmp_path, **options):
    result = syntaxjax.surprisal(model, data, items=tmp_path / "words.jsonl", **options)
    return result, read_records(tmp_path / "words.jsonl")


def test_the_words_come_in_order_and_add_up_to_minus_the_score(model, tmp_path, capsys):
    text = write(tmp_path / "text.txt", "\ufeff" + "\r\n".join(TEXTS))
    flags = "--model", model.name, "--data", text, "--items", tmp_path / "words.jsonl", "--control"
    result = command(capsys, "eval", "surprisal", *flags)
    rows = read_records(tmp_path / "words.jsonl")
    assert [row["word"] for row in rows] == " ".join(TEXTS).split()
    sums = [sum(row["surprisal"] for row in rows if row["sentence"] == n) for n in (1, 2, 3)]
    np.testing.assert_allclose(sums, np.negative(syntaxjax.score_sentences(model, TEXTS)), 1e-6)
    assert result["surprisal"] == pytest.approx(sum(sums) / len(rows))
    assert result["jackknife"][0] == pytest.approx(sum(sums[1:]) / (len(rows) - 2))
    assert result["interval"][0] < result["surprisal"] < result["untrained_surprisal"]


def test_context_is_of_the_same_document(causal, tmp_path):
    text = write(tmp_path / "text.txt", "Who sang?\nBirds fly.\nThe dogs sleep.\n\nBirds fly.")
    _, rows = words_of(causal, text, tmp_path, context=1)
    expected = {
        (2, 1): surprisal_after(causal, "Who sang?", "Birds"),
        (3, 2): surprisal_after(causal, "Birds fly. The", "dogs"),
        (4, 1): surprisal_after(causal, "", "Birds"),
    }
    found = {(row["sentence"], row["position"]): row["surprisal"] for row in rows}
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-4)


def test_a_line_is_one_sentence_however_long(causal, tmp_path):
    story = " ".join(["The children sleep."] * 420)
    assert len(story) > 8000
    _, rows = words_of(causal, write(tmp_path / "story.txt", f"{story}\nBirds fly."), tmp_path)
    places = [(row["sentence"], row["position"]) for row in rows]
    assert places == [*((1, n) for n in range(1, 1261)), (2, 1), (2, 2)]


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize("name", ["words.tok", "words.txt"])
def test_a_table_of_words_is_not_scored_as_prose(causal, tmp_path, name, separator):
    rows = [("word", "zone", "item"), *((w, str(n), "1") for n, w in enumerate(TEXTS[2].split()))]
    table = write(tmp_path / name, "\n".join(map(separator.join, rows)))
    with pytest.raises(syntaxjax.UserError, match="table"):
        syntaxjax.surprisal(causal, table)


def test_the_trailing_space_moves_the_end_of_a_word_into_it(causal, masked, tmp_path):
    tokenizer, text = causal.tokenizer, "The dogs sleep."
    ids = [tokenizer.special("start"), *tokenizer.encode([text])[0].ids]
    starts = [n for n in range(tokenizer.size) if tokenizer.piece(n).startswith("▁")]
    after = log_probabilities(causal, ids)[:, [*starts, tokenizer.special("end")]]
    word_ends = scipy.special.logsumexp(after, axis=1)
    bounds = [n - 1 for n, id_ in enumerate(ids) if id_ in starts] + [len(ids) - 1]
    plain = np.add.reduceat(token_surprisals(causal, text), bounds[:-1])
    _, rows = words_of(causal, [text], tmp_path, trailing_space=True)
    expected = plain - np.diff(word_ends[bounds])
    np.testing.assert_allclose([row["surprisal"] for row in rows], expected, atol=1e-4)
    with pytest.raises(syntaxjax.UserError, match="needs --scoring causal"):
        syntaxjax.surprisal(masked, [text], trailing_space=True)


@pytest.mark.slow
def test_minicons_gives_the_same_surprisals(tmp_path):
    from minicons import scorer

    text = "The souvenirs, however, were unaffordable."

    def check(name, token_scores, **options):
        _, rows = words_of(name, [text], tmp_path, **options)
        bounds = np.cumsum([0] + [row["tokens"] for row in rows])
        assert bounds[-1] == len(token_scores)
        expected = -np.add.reduceat([score for _, score in token_scores], bounds[:-1])
        np.testing.assert_allclose([row["surprisal"] for row in rows], expected, atol=2e-3)

    theirs = scorer.IncrementalLMScorer("distilbert/distilgpt2")
    theirs.bow_subword_idx.append(theirs.tokenizer.eos_token_id)  # the end also ends a word
    for corrected in (False, True):
        (scores,) = theirs.token_score([text], bos_token=True, bow_correction=corrected)
        check("distilbert/distilgpt2", scores[1:], trailing_space=corrected)
    theirs = scorer.MaskedLMScorer("distilbert/distilbert-base-uncased")
    theirs.tokenizer.batch_encode_plus = theirs.tokenizer.__call__  # gone in transformers 5
    (scores,) = theirs.token_score([text], PLL_metric="within_word_l2r")
    check("distilbert/distilbert-base-uncased", scores, scoring="within_word_l2r")


def test_ewok_and_comps_score_the_continuation_alone(causal):
    ewok, comps = (
        syntaxjax.score_pairs(causal, CASES / name).iloc[0]
        for name in ("ewok.jsonl", "comps.jsonl")
    )
    contexts = "The towel fell in the pond.", "The towel hung in the sun."
    expected = [
        *(surprisal_after(causal, context, "The towel is wet.") for context in contexts),
        *(surprisal_after(causal, thing, "boils water.") for thing in ("A kettle", "A pillow")),
    ]
    found = [-row[key] for row in (ewok, comps) for key in ("good_score", "bad_score")]
    assert found == pytest.approx(expected, rel=1e-5)
    assert ewok["paradigm"] == "materials"


def test_a_prefix_is_read_and_not_scored_in_any_normalisation(model, tmp_path):
    rows = [{"prefix": "The dogs", "continuation_good": "sleep.", "continuation_bad": "sléeps."}]
    whole = [("The dogs sleep.", "The dogs sléeps.")]
    own, of_whole = (syntaxjax.score_pairs(model, x, tokens=True).iloc[0] for x in (rows, whole))
    prefix = len(model.tokenizer.encode(["The dogs"])[0])
    assert own["bad_tokens"] == of_whole["bad_tokens"][prefix:]
    assert own["bad_token_scores"] == pytest.approx(of_whole["bad_token_scores"][prefix:], abs=1e-5)
    for option, size in (("per_token", len(own["bad_tokens"])), ("per_byte", 9)):
        scaled = syntaxjax.score_pairs(model, rows, **{option: True})["bad_score"][0]
        assert scaled == pytest.approx(sum(own["bad_token_scores"]) / size)

    assert PairFiles(rows).hash != PairFiles(whole).hash


def test_a_mean_over_part_of_blimp_is_marked(causal):
    result = syntaxjax.minimal_pairs(causal, [(*TEXTS[:2], "wh_island"), (*TEXTS[1:], "passive_1")])
    assert result["partial"] == "Part of BLiMP: 2 of 67 paradigms, 2 of 67,000 pairs"
    assert part_of_suite(dict.fromkeys(BLIMP, 1000)) is None
    assert "67 of 67 paradigms, 6,700" in part_of_suite(dict.fromkeys(BLIMP, 100))
    assert part_of_suite({"transitive": 5, "ba": 5, "classifier": 5}) is None


def test_a_mean_over_part_of_zorro_is_marked(causal, tmp_path):
    file = tmp_path / "irregular-verb.txt"
    file.write_text("she eated it .\nshe ate it .\n")
    result = syntaxjax.minimal_pairs(causal, file)
    assert result["partial"] == "Part of Zorro: 1 of 23 paradigms, 1 of 46,000 pairs"
