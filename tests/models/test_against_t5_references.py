"""Our T5, decoding and Adafactor beside PyTorch's."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from support import AWKWARD_TEXT, STEP, config_for, reference

import syntaxjax
from syntaxjax.inference.generation import decode_examples
from syntaxjax.models.attention import position_buckets
from syntaxjax.models.encoder_decoder import EncoderDecoder, bind_t5
from syntaxjax.step.examples import FixedSource
from syntaxjax.step.packing import BatchLayout, Example
from syntaxjax.step.task import Seq2SeqPipeline, Seq2SeqTask
from syntaxjax.training.optimizer import adafactor

pytestmark = pytest.mark.slow


def mean_loss(architecture, examples):
    """A function of the parameters, through the training task's packed rows."""
    source = FixedSource(examples, len(examples), 0)
    layout = BatchLayout.fitted(source.sample, source.batch_size, longest=source.longest)
    task = Seq2SeqTask(Seq2SeqPipeline(source, layout, architecture.padding_id), architecture)

    def loss(params):
        term = task.loss_terms(params, task.pipeline.batch(0), 0, None, {})["cross_entropy"]
        return term.total / term.divisor

    return loss


def with_end(output):
    return output.ids + [1] * (not output.cut)


@pytest.mark.parametrize("name", reference("t5")["models"])
def test_published_models_meet_the_reference(name):
    expected, model = reference("t5")["models"][name], syntaxjax.load_model(name)
    cases, encode = expected["cases"], model.tokenizer.encode_with_sentinels
    examples = [Example([*encode(c["input"]), 1], [*encode(c["target"]), 1]) for c in cases]
    assert [e[:2] for e in examples] == [(c["input_ids"], c["label_ids"]) for c in cases]
    loss = jax.jit(mean_loss(model.t5, examples))(model.params)
    assert loss == pytest.approx(expected["batch_loss"], abs=1e-3)

    vectors = 5 * np.sin(0.1 * np.outer([1, 2, 3], np.arange(1, model.t5.width + 1)))
    prefixed = dataclasses.replace(
        model,
        architecture=dataclasses.replace(model.t5, tuned_prefix=3),
        params=model.params | {"prefix": {"embedding": vectors.astype("f")}},
    )

    @jax.jit(static_argnums=0)
    def run(architecture, params, rows):
        network = bind_t5(architecture, params)
        encoded = network.encode(rows).final
        return encoded[0], network.logits(network.decode(encoded, rows))[0]

    for each, key, prefix in ((model, "", ()), (prefixed, "prefix_", range(3))):
        inputs = [example._replace(prefix=prefix) for example in examples]
        outputs = decode_examples(each, inputs, 24)
        assert list(map(with_end, outputs)) == [case[f"{key}greedy_ids"] for case in cases]
        for example, case in zip(inputs, cases, strict=True):
            encoded, logits = run(
                each.t5, each.params, BatchLayout(1, 1, 64, 32).pack([example], 0)
            )
            nll = -jax.nn.log_softmax(logits)[np.arange(len(example.target)), example.target]
            assert nll.mean() == pytest.approx(case[f"{key}loss"], abs=1e-3)
            if not prefix:
                np.testing.assert_allclose(nll, case["token_nll"], atol=1e-3)
                top = np.asarray(logits[0])[case["first_step_top5_ids"]]
                np.testing.assert_allclose(top, case["first_step_top5_logits"], atol=1e-3)
                first = case["encoder_output_position0_first8"]
                np.testing.assert_allclose(encoded[0, :8], first, atol=1e-3)
    assert syntaxjax.generate(model, [cases[0]["input"]], max_tokens=24) == [
        cases[0]["greedy_text"]
    ]


def in_pytorch(model, folder):
    import transformers

    syntaxjax.export(model, folder)
    kind = transformers.AutoModelForSeq2SeqLM
    network, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return network.eval(), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("gated", [False, True])
def test_an_export_has_the_same_ids_loss_and_gradients(dataset, tmp_path, gated):
    import torch

    settings = STEP | {"model.gated": gated, "model.tie_embeddings": not gated, "train.steps": 1}
    model = syntaxjax.train(config_for(dataset, settings, "step:tiny"), tmp_path / "run")
    network, tokenizer = in_pytorch(model, tmp_path / "model")
    ids = [[*each.ids, model.t5.end_id] for each in model.tokenizer.encode(AWKWARD_TEXT)]
    assert tokenizer(AWKWARD_TEXT)["input_ids"] == ids

    examples = [Example(ids[0], ids[1]), Example(ids[2], ids[3][:5]), Example(ids[1][:4], ids[0])]
    total = sum(
        network(torch.tensor([e.source]), labels=torch.tensor([e.target])).loss * len(e.target)
        for e in examples
    )
    expected = total / sum(len(e.target) for e in examples)
    expected.backward()
    loss, gradient = jax.jit(jax.value_and_grad(mean_loss(model.t5, examples)))(model.params)
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    renamed, _ = in_pytorch(dataclasses.replace(model, params=gradient), tmp_path / "gradient")
    for (key, theirs), ours in zip(network.named_parameters(), renamed.parameters(), strict=True):
        np.testing.assert_allclose(ours.detach(), theirs.grad, atol=2e-5, rtol=1e-4, err_msg=key)


def assert_decodes_as_transformers(model, network, inputs, most_tokens, beams, penalty=1.0):
    import torch

    examples = [Example(ids, ()) for ids in inputs]
    outputs = decode_examples(model, examples, most_tokens, beams, penalty)
    options = {"num_beams": beams, "length_penalty": penalty} if beams > 1 else {}
    for ids, output in zip(inputs, outputs, strict=True):
        theirs = network.generate(torch.tensor([ids]), max_new_tokens=most_tokens, **options)[0, 1:]
        assert output.ids + [model.t5.end_id] * (not output.cut) == theirs.tolist()
    return outputs


@pytest.mark.parametrize(("beams", "penalty"), [(1, 1.0), (3, 1.0), (4, 0.0), (2, 2.0)])
def test_decoding_gives_transformers_outputs(step, tmp_path, beams, penalty):
    network, _ = in_pytorch(step, tmp_path / "model")
    sentences = [sentence.text for sentence in step.run.dataset().dev][:12]
    inputs = [[*each.ids, step.t5.end_id] for each in step.tokenizer.encode(sentences)]
    assert_decodes_as_transformers(step, network, inputs, 14, beams, penalty)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_long_output_keeps_its_key_value_cache(step, tmp_path, beams):
    """The cache starts short, and grows. Random weights write long and varied text."""
    untied = step.t5.replace(tie_embeddings=False, scale_output=False)
    params = jax.jit(lambda key: EncoderDecoder.initial_params(untied, key))(jax.random.key(0))
    model = dataclasses.replace(step, architecture=untied, params=params, run=None)
    network, _ = in_pytorch(model, tmp_path / "model")
    inputs = [[*range(start, start + 6), untied.end_id] for start in (300, 320, 340)]
    outputs = assert_decodes_as_transformers(model, network, inputs, 80, beams)
    assert any(len(set(output.ids[60:])) > 3 for output in outputs)


@pytest.mark.parametrize("causal", [False, True])
def test_position_buckets(causal):
    import torch
    from transformers.models.t5.modeling_t5 import T5Attention

    offsets = np.arange(-600, 600)
    theirs = T5Attention._relative_position_bucket(torch.tensor(offsets), not causal, 32, 128)
    np.testing.assert_array_equal(position_buckets(offsets, 32, 128, causal), theirs)


def test_adafactor_with_two_rates():
    import torch
    from transformers.optimization import Adafactor

    generator = np.random.default_rng(0)
    shapes = {"prefix": (3, 5), "matrix": (7, 4), "vector": (6,)}
    params = {name: generator.normal(size=shape).astype("f") for name, shape in shapes.items()}
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in params.items()}
    groups = [{"params": [t], "lr": 1.0 if n == "prefix" else 0.01} for n, t in tensors.items()]
    theirs = Adafactor(groups, lr=0.01, relative_step=False, scale_parameter=False)
    ours = optax.chain(adafactor({"prefix": 100}), optax.scale(0.01))
    state = ours.init(params)
    for scale in (1, 0.1, 5, 1):
        gradient = {n: generator.normal(0, scale, shape).astype("f") for n, shape in shapes.items()}
        changes, state = ours.update(gradient, state, params)
        params = optax.apply_updates(params, changes)
        for name, tensor in tensors.items():
            tensor.grad = torch.tensor(gradient[name])
        theirs.step()
    for name, tensor in tensors.items():
        np.testing.assert_allclose(params[name], tensor.detach(), atol=1e-5)
