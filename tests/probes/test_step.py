import collections
import dataclasses

import jax
import numpy as np
import pytest
from support import PLANTED_HEADS, command

import syntaxjax
from syntaxjax.config.catalogue import Catalogue
from syntaxjax.inference.generation import decode_examples
from syntaxjax.models.edits import with_edits
from syntaxjax.models.encoder_decoder import bind_t5
from syntaxjax.probes.step import lookup_heads
from syntaxjax.probes.step.head_masking import HeadMasker, blocking_edit
from syntaxjax.probes.step.step_accuracy import held_out_examples
from syntaxjax.step.packing import BatchLayout
from syntaxjax.step.transformations import initial_prefix


@pytest.fixture(scope="module")
def dev(step):
    return held_out_examples(step, None, None, None, "utf-8")[:2]


def with_greedy_targets(step, examples):
    outputs = decode_examples(step, examples, 48)
    return [
        example._replace(target=output.ids + [step.t5.end_id] * (not output.cut))
        for example, output in zip(examples, outputs, strict=True)
    ]


def test_teacher_forcing_agrees_with_greedy_decoding(step, dev):
    own = with_greedy_targets(step, [tree.example for tree in dev[1]])
    wrong = [each._replace(target=[*each.target[:-1], 7]) for each in own]
    mixed = [each for pair in zip(own, wrong, strict=True) for each in pair]
    masker = HeadMasker(step, mixed)
    unmasked = [masker.blocked(example, heads=()) for example in mixed]
    assert masker.correct(mixed, unmasked).tolist() == [True, False] * len(own)


def test_masking_zeroes_weights_without_renormalising(step, dev):
    """The masked example lies behind another in its row."""
    other = example = dev[1][0].example
    length = example.input_length
    rows = BatchLayout(1, 1, 2 * length, 96).pack([other, example], 0)

    @jax.jit
    def observed(params):
        network = bind_t5(step.t5, params)
        return network.encode(rows, observe=lambda heads: heads.weights[0]).observed

    def weights(heads, whole_head=False):
        masker = HeadMasker(step, [example], whole_head)
        blocked = [masker.blocked(other, ()), masker.blocked(example, heads)]
        return np.array(observed(with_edits(step.params, blocking_edit(rows, blocked))))

    expected = weights([])
    expected[1, 0, :, length : length + 3] = 0
    np.testing.assert_array_equal(weights([(1, 0)]), expected)
    expected[1, 0, :, length:] = 0
    np.testing.assert_array_equal(weights([(1, 0)], whole_head=True), expected)


def test_the_controls_mask_as_many_heads_and_keys(step, dev):
    examples, generator = [tree.example for tree in dev[1]], np.random.default_rng(0)
    masker = HeadMasker(step, examples)
    anywhere = [np.argwhere(masker.at_random(e, 1, generator)) for e in examples]
    others = [np.argwhere(masker.some_of(e, {(1, 0), (1, 1)}, 1, generator)) for e in examples]
    assert all(len(at) == 3 and len(np.unique(at[:, 1:], axis=0)) == 1 for at in anywhere + others)
    assert all(
        at[:, 0].max() < e.input_length - 1 for at, e in zip(anywhere, examples, strict=True)
    )
    assert len({tuple(at[0, 1:]) for at in anywhere}) == 4
    assert max(at[:, 0].max() for at in anywhere) > 3
    assert {(*at[:, 0], at[0, 1]) for at in others} == {(0, 1, 2, 1)}
    too_few = masker.compare(examples, {(0, 0), (0, 1)}, {(1, 0)}, 1, generator)
    assert too_few["other_lookup_heads"] is None


def test_a_control_with_no_choice_scores_as_the_mask_does(step, dev):
    """Random weights make the outputs depend on the encoder's attention."""
    generator, every_head = np.random.default_rng(0), set(np.ndindex(2, 2))
    params = jax.tree.map(lambda x: generator.normal(size=x.shape).astype(x.dtype), step.params)
    model = dataclasses.replace(step, params=params)
    examples = with_greedy_targets(model, [tree.example for tree in dev[1]])
    masker = HeadMasker(model, examples, whole_head=True)
    scores = masker.compare(examples, every_head, every_head, 1, generator)
    assert scores["random_heads"] == scores["other_lookup_heads"] == scores["masked"]
    assert scores["masked"] < scores["unmasked"] == 1


def test_discovery_finds_a_planted_head(step, dev, monkeypatch):
    maker, examples = dev
    examples = [each for each in examples if "det" in each.rules]

    def planted(function, model, rows):
        for index, row in rows:
            keys, weights = (np.zeros((len(row["tokens"]), 2, 2), kind) for kind in (int, float))
            keys[:] = [maker.space.rule_of(slot)[0] for slot in row["prefix"][:3]].index("det")
            keys[:, 1, 1] = len(keys) - 1
            weights[:] = [[0.49, 0.5], [0.1, 0.9]]
            yield index, (keys, weights)

    monkeypatch.setattr(lookup_heads, "map_rows", planted)
    (found,) = lookup_heads.discover(step, maker, examples)
    pieces = [
        p for e in examples for w in e.words if w.relation == "det" for p in maker.pieces(w.form)
    ]
    count = sum(step.tokenizer.piece(piece) != "▁" for piece in pieces)
    assert found == {"relation": "det", "layer": 0, "head": 1, "count": count, "in_sample_share": 1}
    assert not lookup_heads.discover(step, maker, examples, min_count=count + 1)


def test_heads_are_measured_on_other_sentences_than_found_them(step, synthetic, monkeypatch):
    seen = []

    def landings(model, maker, examples):
        seen.append({tuple(word.form for word in tree.words) for tree in examples})
        return {("det", 0, 1): collections.Counter(det=3, obj=len(seen) ** 2)}

    def one_rule_examples(maker, examples, *_):
        landings(step, maker, examples)
        return []

    monkeypatch.setattr(lookup_heads, "_landings", landings)
    monkeypatch.setattr(lookup_heads, "_one_rule_examples", one_rule_examples)
    (head,) = syntaxjax.lookup_heads(step, synthetic[1], limit=30)["heads"]
    found_on, measured_on, masked_on = seen
    assert found_on and masked_on == measured_on and not found_on & measured_on
    assert (head["in_sample_share"], head["share"]) == (3 / 4, 3 / 7)


def test_a_prefix_starts_at_the_mean_and_reads_back_as_its_rules(step, dev):
    table = np.asarray(bind_t5(step.t5, step.params).rules())
    mean = np.mean([table[[*each.example.prefix, 1]] for each in dev[1]], axis=0)
    start = initial_prefix(step.params, step.step_facts, 4)
    np.testing.assert_allclose(start["prefix"]["embedding"], mean, atol=1e-5)

    vectors = 30 * table[dev[0].space.prefix({"det": "rev", "obj": "bracket-1"})]
    tuned = dataclasses.replace(
        step,
        architecture=dataclasses.replace(step.t5, tuned_prefix=3),
        params=step.params | {"prefix": {"embedding": vectors}},
    )
    read = syntaxjax.read_prefix(tuned, rules="det=rev,obj=rev,amod=rev")
    assert read["rules"] == "det=rev,obj=bracket-1"
    assert [read[key] for key in ("precision", "recall", "f1")] == pytest.approx(
        [1 / 2, 1 / 3, 0.4]
    )


def test_the_commands_on_a_run_and_on_a_treebank(step, synthetic, dev, capsys, monkeypatch):
    scores = command(capsys, "eval", "step", "--model", step.name)
    unchanged = np.mean([each.example.source == each.example.target for each in dev[1]])
    assert scores["scores"]["copy"]["exact_match"] == unchanged > 0
    on_trees = "--model", step.name, "--data", synthetic[1], "--limit", 30
    other = command(capsys, "eval", "step", *on_trees)
    assert other["examples"] + sum(other["dropped"].values()) == 30
    monkeypatch.setattr(lookup_heads, "discover", lambda *_: PLANTED_HEADS)
    heads = command(capsys, "eval", "lookup_heads", *on_trees, "--draws", 1)
    assert (heads["lookup_heads"], heads["masking"].keys()) == (2, {"det"})
    det = heads["masking"]["det"]
    assert heads["mean_loss"]["masked"]["loss"] == det["unmasked"] - det["masked"]


@pytest.mark.slow
def test_the_other_probes_take_a_t5(step, synthetic, tmp_path):
    on_text = {"perplexity", "uas", "anisotropy", "steering", "twonn", "fisher", "cka", "context"}
    for name in on_text | {"attention_entropy"}:
        assert Catalogue().find(syntaxjax.Probe, name).measure(step, limit=30)["step"] == step.step
    assert syntaxjax.minimal_pairs(step, synthetic[2])["non_finite"] == 0
    assert syntaxjax.frequency_bias(step, synthetic[2])["step"] == step.step
    for probe in (
        syntaxjax.weight_norm,
        syntaxjax.frequency_direction,
        syntaxjax.undertrained_tokens,
    ):
        assert probe(step)["step"] == step.step
