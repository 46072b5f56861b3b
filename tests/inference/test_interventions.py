"""Intervened models, beside models whose weights were changed to the same effect."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import SENTENCES, command, log_probabilities, token_surprisals, write

import syntaxjax
from syntaxjax.inference import batches
from syntaxjax.inference.batches import stack
from syntaxjax.inference.generation import generate_tokens
from syntaxjax.models.networks import bind
from syntaxjax.runs.loading import untrained_model

VECTOR = np.random.default_rng(0).normal(size=16).astype(np.float32)


def with_constant_head(model, layer, head, value=0.0):
    """The head's values are all the same, so it puts out that vector wherever it attends."""
    params, size = jax.tree.map(np.array, model.params), model.architecture.head_size
    values, columns = (
        params["body"]["blocks"][layer]["value"],
        slice(head * size, (head + 1) * size),
    )
    values["kernel"][:, columns], values["bias"][columns] = 0, value
    return dataclasses.replace(model, params=params)


def mean_head(model, sentences, layer, head):
    entries = syntaxjax.activations(model, sentences, sites=["heads"])
    outputs = [entry["sites"]["heads"][layer, : model.trained_length, head] for entry in entries]
    return np.concatenate(outputs).mean(axis=0)


def assert_same_scores(model, reference, plain):
    ours, expected, before = (
        syntaxjax.score_sentences(each, SENTENCES) for each in (model, reference, plain)
    )
    np.testing.assert_allclose(ours, expected, rtol=1e-5)
    assert not np.allclose(ours, before, rtol=1e-4)


def test_an_ablated_head_puts_out_zero_or_its_mean(causal):
    zeroed = syntaxjax.ablate(causal, "1.0", replace_with="zero")
    assert_same_scores(zeroed, with_constant_head(causal, 1, 0), causal)
    ablated = syntaxjax.ablate(causal, [(0, 1)], data=SENTENCES)
    for ours, plain in ((ablated, causal), (untrained_model(ablated), untrained_model(causal))):
        mean = mean_head(plain, SENTENCES, 0, 1)
        np.testing.assert_allclose(mean_head(ours, SENTENCES[:1], 0, 1), mean, atol=1e-6)
    expected = with_constant_head(causal, 0, 1, mean_head(causal, SENTENCES, 0, 1))
    assert_same_scores(ablated, expected, causal)


def test_positions_and_features_are_edited_in_packed_rows(causal):
    edited = syntaxjax.intervene(causal, "embeddings", lambda x: x + VECTOR, positions=[2, 5])
    edited = syntaxjax.intervene(edited, "features", lambda x: x - VECTOR)
    params = jax.tree.map(np.array, causal.params)
    params["body"]["positions"]["embedding"][[2, 5]] += VECTOR
    params["body"]["final_norm"]["bias"] -= VECTOR
    assert_same_scores(edited, dataclasses.replace(causal, params=params), causal)


def test_decoding_edits_the_prompt_and_the_output_at_their_positions(causal):
    edited = syntaxjax.intervene(causal, "mlp", lambda x: 9 * VECTOR, layers=1, positions=[2, 5])
    prompts = [[causal.tokenizer.special("start"), *range(300, end)] for end in (301, 304)]
    outputs = generate_tokens(edited, prompts, 6)
    for prompt, ids in zip(prompts, outputs, strict=True):
        likeliest = log_probabilities(edited, prompt + ids).argmax(axis=-1)
        assert ids == likeliest[len(prompt) - 1 : -1].tolist() != []
        assert (
            ids != log_probabilities(causal, prompt + ids).argmax(-1)[len(prompt) - 1 : -1].tolist()
        )


def test_edits_and_means_are_the_same_when_rows_are_split_over_devices(causal, monkeypatch):
    def measured():
        edited = syntaxjax.intervene(causal, "mlp", lambda x: x + VECTOR, layers=0, positions=2)
        edited = syntaxjax.ablate(edited, "1.0", data=SENTENCES)
        outputs = syntaxjax.generate(edited, ["The", "The dogs", "A", "A cat"], max_tokens=4)
        return syntaxjax.score_sentences(edited, SENTENCES), outputs

    scores, outputs = measured()
    assert jax.device_count() == 4
    monkeypatch.setattr(batches, "_devices", lambda model: jax.devices())
    assert measured() == (pytest.approx(scores, rel=1e-5), outputs)


def test_a_sweep_compiles_once_and_leaves_the_model_as_it_was(causal):
    rows, traces = stack([{"tokens": range(300, 306), "causal": True}], 1, 6), []

    @jax.jit
    def states(params):
        traces.append(1)
        return bind(causal.architecture, params).body(rows).final.sum()

    before, totals = states(causal.params), set()
    for number, where in enumerate(({"heads": "0.1"}, {"layers": [1], "positions": 3}, {})):
        value = VECTOR[number : number + 8]
        edited = syntaxjax.intervene(causal, "heads", lambda x, value=value: x * value, **where)
        totals.add(float(states(edited.params)))
    assert states(causal.params) == before not in [*totals]
    assert (len(traces), len(totals)) == (2, 3)


def test_a_function_is_read_when_the_model_is_made(causal):
    scale = [0.0]

    def scaled(x):
        return scale[0] * x

    removed = syntaxjax.intervene(causal, "mlp", scaled)
    scale[0] = 1.0
    kept = syntaxjax.intervene(causal, "mlp", scaled)
    plain, same, other = (token_surprisals(each, SENTENCES[0]) for each in (causal, kept, removed))
    np.testing.assert_allclose(same, plain, rtol=1e-5)
    assert not np.allclose(other, plain, rtol=1e-3)


def test_gradients_reach_the_arrays_of_an_edit(causal):
    batch = syntaxjax.example_batch(causal, SENTENCES)

    def loss(addition):
        edited = syntaxjax.intervene(causal, "mlp", lambda x: x + addition, layers=0)
        return syntaxjax.loss_function(edited)(causal.params, batch)

    of_weights = jax.jit(jax.grad(syntaxjax.loss_function(causal)))(causal.params, batch)
    expected = of_weights["body"]["blocks"][0]["feedforward_out"]["bias"]
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(jnp.zeros(16)), expected, atol=1e-5)


def test_a_run_from_stored_states_equals_a_patch_of_the_whole_run(causal):
    rows, at = stack([{"tokens": range(300, 306), "causal": True}], 1, 6), np.array([[5, 2]])

    @jax.jit
    def whole(params):
        return bind(causal.architecture, params).body(rows, at=at)

    @jax.jit
    def from_layer(layer, states):
        return bind(causal.architecture, causal.params).body.from_layer(rows, layer, states, at)

    stored = jax.jit(lambda: bind(causal.architecture, causal.params).body(rows).layers)()
    for layer, states in enumerate(stored):
        edited = syntaxjax.intervene(
            causal, "residual", lambda x: VECTOR, layers=layer, positions=2
        )
        ours = from_layer(layer, states.at[0, 2].set(VECTOR))
        np.testing.assert_allclose(ours, whole(edited.params).final, atol=1e-5)


def test_the_command_takes_the_mean_over_held_out_text_or_else_its_data(causal, tmp_path, capsys):
    text = write(tmp_path / "text.txt", "\n".join(SENTENCES))
    pairs = write(tmp_path / "pairs.tsv", f"good\tbad\n{SENTENCES[0]}\t{SENTENCES[2]}")
    (exported,) = syntaxjax.export(causal, tmp_path / "exported")
    for model, flags, sentences in [
        (causal.name, [], syntaxjax.read_sentences(causal)),
        (causal.name, ["--ablate_data", text], SENTENCES),
        (exported, [], SENTENCES),
    ]:
        flags = "--model", model, "--data", text, "--ablate", "0.1", *flags
        reference = with_constant_head(causal, 0, 1, mean_head(causal, sentences, 0, 1))
        expected = pytest.approx(syntaxjax.perplexity(reference, text)["perplexity"], rel=1e-5)
        assert command(capsys, "eval", "perplexity", *flags)["perplexity"] == expected
    result = command(
        capsys, "eval", "pairs", "--model", exported, "--data", pairs, "--ablate", "0.1"
    )
    assert f"heads 0.1 set to the mean over 2 sentences of {pairs}" in result["model"]


def test_stored_results_are_keyed_by_the_intervention(causal, tmp_path, monkeypatch):
    monkeypatch.setattr(syntaxjax.Plot, "files", lambda plot: {})

    def tracked(addition):
        edited = syntaxjax.intervene(causal, "mlp", lambda x: x + addition, layers=0)
        return syntaxjax.track(edited, "perplexity", text=SENTENCES, out=tmp_path / "out")

    first, other, again = map(tracked, (VECTOR, 0 * VECTOR, VECTOR.copy()))
    plain = syntaxjax.perplexity(causal, SENTENCES)["perplexity"]
    assert first == again and first[-1]["perplexity"] != pytest.approx(plain)
    assert other[-1]["perplexity"] == pytest.approx(plain, rel=1e-5)
    assert len((tmp_path / "out" / "results.jsonl").read_text().splitlines()) == 2 * len(first)


@pytest.mark.parametrize(
    ("site", "options", "message"),
    [
        ("heads", {"heads": "2.0"}, "no layer 2 in the heads of .* numbered 0 to 1"),
        ("heads", {"heads": "1.10"}, "no head 10 in layer 1 of .* numbered 0 to 1"),
        ("heads", {"heads": [1.1]}, "1.1 is not a head. Write LAYER.HEAD"),
        ("residual", {"layers": 3}, "no layer 3 in the residual of .* numbered 0 to 2"),
        ("mlp", {"positions": -1}, "no position -1"),
        ("mlp", {"layers": []}, "one or more whole numbers"),
        ("mlp", {"heads": "0.0"}, "has no heads"),
        ("decoder.mlp", {}, "must be one of: embeddings, heads"),
        ("heads", {"function": lambda x: x + VECTOR}, "one vector of 8 numbers"),
        ("mlp", {"function": lambda x: x[:, 3]}, "one vector of 16 numbers"),
    ],
)
def test_what_a_model_lacks_is_named(causal, site, options, message):
    with pytest.raises(syntaxjax.UserError, match=message):
        syntaxjax.intervene(causal, site, **{"function": jnp.zeros_like} | options)


def test_what_cannot_honour_an_edit_refuses_it(causal, tmp_path):
    edited, long = syntaxjax.intervene(causal, "mlp", jnp.zeros_like, positions=2), "The dogs " * 9
    rows = [{"text": text, "label": number % 2} for number, text in enumerate(SENTENCES)]
    for call, message in [
        (lambda: syntaxjax.export(edited, tmp_path / "model"), "no transformers class"),
        (lambda: syntaxjax.finetune(edited, rows[:3], tmp_path / "out", dev=rows[3:]), "fine-tun"),
        (lambda: syntaxjax.onsets(edited), "measured without it"),
        (lambda: syntaxjax.score_sentences(edited, [long]), "sliding window"),
        (lambda: syntaxjax.surprisal(edited, [long]), "sliding window"),
        (lambda: syntaxjax.perplexity(edited, [long]), "too long to be read whole"),
        (lambda: syntaxjax.perplexity(edited, scoring="causal_no_bos"), "start token"),
        (lambda: syntaxjax.context_window(edited), "cuts spans"),
        (lambda: syntaxjax.ablate(dataclasses.replace(causal, run=None), "0.0"), "--ablate_data"),
    ]:
        with pytest.raises(syntaxjax.UserError, match=message):
            call()
    plain = syntaxjax.weight_norm(causal, control=False)
    assert syntaxjax.weight_norm(edited, control=False)["weight_norm"] == plain["weight_norm"]


def test_steering_and_the_fisher_measure_the_edit(causal):
    """Without the MLPs' outputs, their weights make no difference, and have no gradient."""
    params, text = jax.tree.map(np.array, causal.params), SENTENCES[3:4]
    params["body"]["blocks"][0]["feedforward_out"]["kernel"] += VECTOR
    changed = dataclasses.replace(causal, params=params)
    edited = [syntaxjax.intervene(each, "mlp", jnp.zeros_like) for each in (causal, changed)]
    for probe, key in [
        (syntaxjax.frequency_steering, "shift"),
        (functools.partial(syntaxjax.empirical_fisher, control=False), "fisher"),
    ]:
        first, second = (probe(each, text)[key] for each in edited)
        assert first == pytest.approx(second) and first != 0
