import collections
import dataclasses
import itertools

import numpy as np
import pytest
from support import command, reference, write

import syntaxjax
from syntaxjax.corpus.readers.passages import PassageReader
from syntaxjax.probes.attention.uas import Tally, summarise
from syntaxjax.probes.sentence_groups import GROUPS, share_interval


def uas_word_by_word(model, sentences, variant):
    hits, total = collections.defaultdict(collections.Counter), 0
    outputs = syntaxjax.activations(model, [s.text for s in sentences], attention=True)
    for sentence, output in zip(sentences, outputs, strict=True):
        ends = [end for _, end in model.tokenizer.encode([sentence.text])[0].offsets]
        owner = np.searchsorted([word.end for word in sentence.words], ends)
        pieces = [1 + np.flatnonzero(owner == index) for index in range(len(sentence.words))]
        scored = [(u, w) for u, w in enumerate(sentence.words) if w.head and w.relation != "punct"]
        total += len(scored)
        for head in np.ndindex(output["attention"].shape[:2]):
            weights = output["attention"][head]
            up = np.array([[weights[np.ix_(u, v)].sum(1).mean() for v in pieces] for u in pieces])
            np.fill_diagonal(up, 0)
            tables = {"symmetric": [np.maximum(up, up.T)], "dependent_to_parent": [up]}
            for direction, table in enumerate(tables.get(variant, [up, up.T])):
                for u, word in scored:
                    weight = table[u, word.head - 1]
                    hit = weight > 0 and table[u].argmax() == word.head - 1
                    hits[word.relation][direction, head] += (
                        weight if variant == "continuous" else hit
                    )
    return sum(max(counter.values()) for counter in hits.values()) / total


@pytest.mark.parametrize("variant", ["standard", "dependent_to_parent", "symmetric", "continuous"])
def test_uas_is_that_of_the_definition(model, synthetic, variant):
    model = dataclasses.replace(model, trained_length=64)
    sentences = list(itertools.islice(PassageReader().read(str(synthetic[1])), 12))
    result = syntaxjax.attention_uas(model, synthetic[1], limit=12, variant=variant)
    expected = uas_word_by_word(model, sentences, variant)
    assert result["in_sample_uas"] == pytest.approx(expected, abs=1e-6)
    assert result["interval"][0] < result["uas"] < min(expected, result["interval"][1])
    next_word = [
        word.head == index + 2
        for sentence in sentences
        for index, word in enumerate(sentence.words)
        if word.head and word.relation != "punct"
    ]
    assert result["words"] == len(next_word)
    assert result.get("next_word_floor") == (
        None if variant == "continuous" else np.mean(next_word)
    )


def test_heads_are_never_selected_on_the_scored_sentences(masked, dataset, synthetic):
    result = syntaxjax.attention_uas(masked, limit=10, select_on=dataset)
    in_sample = syntaxjax.attention_uas(masked, limit=10)["in_sample_uas"]
    assert result["uas"] < result["in_sample_uas"] == in_sample
    with pytest.raises(syntaxjax.UserError, match="--select_on"):
        syntaxjax.attention_uas(masked, synthetic[1], select_on=synthetic[1])


def test_heads_come_from_the_selection_set_and_a_new_relation_gets_the_best_overall():
    def tally(**hits):
        heads = {name: np.reshape(values, (1, 1, 1, 2)) for name, values in hits.items()}
        offsets = {name: np.zeros((1, 6)) for name in hits}
        return Tally({name: np.array([10]) for name in hits}, heads, offsets)

    selection, scored = tally(det=[5, 5], obj=[1, 8]), tally(det=[2, 9], obj=[7, 3], new=[6, 4])
    assert summarise(scored, selection, "symmetric")[0]["uas"] == (2 + 3 + 4) / 30


def test_heads_and_offsets_that_guess_score_at_chance():
    random, chance, results = np.random.default_rng(0), 0.1, []
    for _ in range(20):
        words = {f"relation {n}": np.full(GROUPS, 2) for n in range(8)}
        heads, offsets = (
            {name: random.binomial(2, chance, (GROUPS, *shape)) for name in words}
            for shape in ((2, 4, 4), (6,))
        )
        overall, relations = summarise(Tally(words, heads, offsets), None, "standard")
        one_head, one_relation = overall.pop("best_head"), relations["relation 0"]
        results.append(overall | {"one_head": one_head["uas"], "one_relation": one_relation["uas"]})
    for key in ("uas", "offset_floor", "one_head", "one_relation"):
        assert np.mean([result[key] for result in results]) == pytest.approx(chance, abs=0.015)
    assert np.mean([result["in_sample_uas"] for result in results]) > chance + 0.04
    assert np.mean([result["in_sample_offset_floor"] for result in results]) > chance + 0.02


def test_a_repeated_sentence_never_chooses_heads_for_itself(masked, synthetic, tmp_path):
    trees = synthetic[1].read_text().split("\n\n")[:11]

    def measured(trees):
        return syntaxjax.attention_uas(masked, write(tmp_path / "a.conllu", "\n\n".join(trees)))

    once, thrice, alone = measured(trees), measured(3 * trees[::-1]), measured(3 * trees[:1])
    assert (thrice["uas"], thrice["offset_floor"]) == (once["uas"], once["offset_floor"])
    assert alone["uas"] is alone["interval"] is None and alone["in_sample_uas"] > 0


def test_an_interval_covers_a_share_whose_words_go_together_by_sentence():
    random, covered = np.random.default_rng(0), []
    for _ in range(400):
        words = random.integers(5, 30, 40)
        low, high = share_interval(random.binomial(words, random.beta(1, 3, 40)), words)
        covered.append(low < 0.25 < high)
    assert 0.91 < np.mean(covered) < 0.98
    assert share_interval([0] * 20, [5] * 20)[1] > 0.1


def test_sentences_that_cannot_be_scored_are_counted(masked, tmp_path):
    long = "".join(f"{i}\tword\t_\tX\t_\t_\t{i - 1}\tdep\t_\t_\n" for i in range(1, 80))
    first = "".join(long.splitlines(keepends=True)[:3])
    untreed = "1\tHello\t_\t_\t_\t_\t_\t_\t_\t_\n"
    file = write(tmp_path / "mixed.conllu", f"{long}\n{untreed}\n{first}\n")
    result = syntaxjax.attention_uas(masked, file)
    counts = [result[key] for key in ("sentences", "sentences_too_long", "sentences_without_tree")]
    assert counts == [3, 1, 1]


def test_text_without_trees_is_an_error(masked, tmp_path):
    with pytest.raises(syntaxjax.UserError, match="CoNLL-U"):
        syntaxjax.attention_uas(masked, write(tmp_path / "text.txt", "No trees here."))


@pytest.mark.slow
def test_bert_matches_the_reference(public_data, capsys):
    dev, test = (
        next(public_data.glob(f"ud/**/en_ewt-ud-{part}.conllu")) for part in ("dev", "test")
    )
    expected = reference("attention_uas")["expected"]
    on_dev = expected["selected_and_scored_on_dev"]
    arguments = ("eval", "uas", "--model", "bert-base-uncased", "--limit", 500, "--data")
    result = command(capsys, *arguments, dev)
    assert result["words"] == on_dev["uas"]["total"]
    assert result["in_sample_uas"] == pytest.approx(on_dev["uas"]["value"], abs=0.002)
    by_offset = on_dev["best_offset_per_relation"]["correct"]
    assert round(result["in_sample_offset_floor"] * 6142) == by_offset
    for name, relation in on_dev["relations"].items():
        found = result["relations"][name]
        assert found["in_sample_uas"] * found["words"] == pytest.approx(relation["correct"], abs=2)
        if relation["correct"] - relation["runner_up_correct"] > 2:
            assert all(found[key] == relation[key] for key in ("layer", "head", "direction"))
    held_out = command(capsys, *arguments, test, "--select_on", dev)["uas"]
    assert held_out == pytest.approx(
        expected["selected_on_dev_scored_on_test"]["uas"]["value"], abs=0.002
    )
