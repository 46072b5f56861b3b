import collections
import dataclasses
import itertools

import numpy as np
import pytest
from support import command, reference, write

import syntaxjax
from syntaxjax.corpus.readers.passages import PassageReader
from syntaxjax.probes.attention.uas import Tally, summarise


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
    assert result["uas"] == pytest.approx(uas_word_by_word(model, sentences, variant), abs=1e-6)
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
    assert result["uas"] < syntaxjax.attention_uas(masked, limit=10)["uas"]
    with pytest.raises(syntaxjax.UserError, match="--select_on"):
        syntaxjax.attention_uas(masked, synthetic[1], select_on=synthetic[1])


def test_heads_come_from_the_selection_set_and_a_new_relation_gets_the_best_overall():
    def tally(**hits):
        heads = {name: np.reshape(values, (1, 1, 2)) for name, values in hits.items()}
        offsets = {name: np.zeros(6) for name in hits}
        return Tally(collections.Counter(dict.fromkeys(hits, 10)), heads, offsets)

    selection, scored = tally(det=[5, 5], obj=[1, 8]), tally(det=[2, 9], obj=[7, 3], new=[6, 4])
    assert summarise(scored, selection, ("up",))[0]["uas"] == (2 + 3 + 4) / 30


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
    assert result["uas"] == pytest.approx(on_dev["uas"]["value"], abs=0.002)
    assert round(result["offset_floor"] * 6142) == on_dev["best_offset_per_relation"]["correct"]
    for name, relation in on_dev["relations"].items():
        found = result["relations"][name]
        assert found["uas"] * found["words"] == pytest.approx(relation["correct"], abs=2)
        if relation["correct"] - relation["runner_up_correct"] > 2:
            assert all(found[key] == relation[key] for key in ("layer", "head", "direction"))
    held_out = command(capsys, *arguments, test, "--select_on", dev)["uas"]
    assert held_out == pytest.approx(
        expected["selected_on_dev_scored_on_test"]["uas"]["value"], abs=0.002
    )
