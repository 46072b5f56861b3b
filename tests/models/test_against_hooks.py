"""Each site's edit beside a hook in transformers."""

import dataclasses

import jax
import numpy as np
import pytest
from support import SENTENCES

import syntaxjax
from syntaxjax.inference.generation import decode_examples
from syntaxjax.models.encoder_decoder import bind_t5
from syntaxjax.step.packing import BatchLayout, Example

pytestmark = pytest.mark.slow

POSITIONS = [1, 3]
#: By site, the module whose input ("in") or output ("out") it is, in layer 1 or the decoder's 0.
MODULES = {
    "causal": {
        "embeddings": ("transformer.drop", "out"),
        "heads": ("transformer.h.1.attn.c_proj", "in"),
        "attention": ("transformer.h.1.attn.c_proj", "out"),
        "mlp": ("transformer.h.1.mlp", "out"),
        "residual": ("transformer.h.1", "in"),
    },
    "masked": {
        "embeddings": ("{}.embeddings", "out"),
        "heads": ("{}.encoder.layer.1.attention.output.dense", "in"),
        "attention": ("{}.encoder.layer.1.attention.output.dense", "out"),
        "mlp": ("{}.encoder.layer.1.output.dense", "out"),
        "residual": ("{}.encoder.layer.1", "in"),
    },
    "step": {
        "embeddings": ("encoder.block.0", "in"),
        "heads": ("encoder.block.1.layer.0.SelfAttention.o", "in"),
        "attention": ("encoder.block.1.layer.0.SelfAttention.o", "out"),
        "mlp": ("encoder.block.1.layer.1.DenseReluDense", "out"),
        "residual": ("encoder.block.1", "in"),
        "decoder.embeddings": ("decoder.block.0", "in"),
        "decoder.heads": ("decoder.block.0.layer.0.SelfAttention.o", "in"),
        "decoder.attention": ("decoder.block.0.layer.0.SelfAttention.o", "out"),
        "decoder.cross_heads": ("decoder.block.0.layer.1.EncDecAttention.o", "in"),
        "decoder.cross_attention": ("decoder.block.0.layer.1.EncDecAttention.o", "out"),
        "decoder.mlp": ("decoder.block.0.layer.2.DenseReluDense", "out"),
        "decoder.residual": ("decoder.block.0", "in"),
    },
}


def edited_alike(request, name, kind, folder):
    """Our model and transformers', with x replaced by shift - x at every site."""
    import torch

    model, random = request.getfixturevalue(name), np.random.default_rng(0)
    params = jax.tree.map(lambda x: x + random.normal(0, 0.2, x.shape).astype("f"), model.params)
    model = dataclasses.replace(model, params=params)
    network = kind.from_pretrained(syntaxjax.export(model, folder)[0], dtype="float32").eval()
    width, head_size = model.architecture.width, model.architecture.head_size
    for site, (path, side) in MODULES[name].items():
        layer, of_head = int(not site.startswith("decoder.")), site.endswith("heads")
        shift = random.normal(size=head_size if of_head else width).astype("f")
        where = {"heads": [(layer, 1)]} if of_head else {"layers": layer}
        where = {} if site.endswith("embeddings") else where
        model = syntaxjax.intervene(
            model, site, lambda x, shift=shift: shift - x, positions=POSITIONS, **where
        )
        columns = slice(head_size, 2 * head_size) if of_head else slice(None)

        def edit(x, shift=shift, columns=columns):
            x, at = x.clone(), [position for position in POSITIONS if position < x.shape[1]]
            x[:, at, columns] = torch.tensor(shift) - x[:, at, columns]
            return x

        module = network.get_submodule(path.format(network.base_model_prefix))
        if side == "in":
            module.register_forward_pre_hook(lambda _, xs, edit=edit: (edit(xs[0]), *xs[1:]))
        else:
            module.register_forward_hook(lambda _, xs, y, edit=edit: edit(y))
    return model, network.requires_grad_(False)


@pytest.mark.parametrize("name", ["causal", "masked"])
def test_logits_and_scores_equal_those_under_hooks(request, tmp_path, name):
    import torch
    import transformers

    kinds = {
        "causal": transformers.AutoModelForCausalLM,
        "masked": transformers.AutoModelForMaskedLM,
    }
    model, network = edited_alike(request, name, kinds[name], tmp_path / "model")
    entries = syntaxjax.activations(model, SENTENCES, logits=True)
    for entry, score in zip(entries, syntaxjax.score_sentences(model, SENTENCES), strict=True):
        ids = torch.tensor(entry["ids"])
        logits = network(ids[None]).logits[0]
        np.testing.assert_allclose(entry["logits"], logits, atol=1e-4, rtol=0)
        logits, labels = logits[:-1], ids[1:]
        if name == "masked":
            hidden, mask = torch.eye(len(ids), dtype=bool)[1:-1], model.tokenizer.special("mask")
            logits, labels = network(torch.where(hidden, mask, ids)).logits[hidden], ids[1:-1]
        expected = -torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        assert score == pytest.approx(expected.item(), abs=1e-3)


def test_a_t5s_logits_and_beams_equal_those_under_hooks(request, tmp_path):
    import torch
    import transformers

    kind = transformers.AutoModelForSeq2SeqLM
    model, network = edited_alike(request, "step", kind, tmp_path / "model")
    sources = [
        [*encoding.ids, model.t5.end_id] for encoding in model.tokenizer.encode(SENTENCES[:2])
    ]
    examples = [Example(source, source[::-1]) for source in sources]
    rows = BatchLayout(1, 1, 64, 64).pack(examples, model.t5.padding_id)

    @jax.jit
    def logits(params):
        ours = bind_t5(model.t5, params)
        return ours.logits(ours.decode(ours.encode(rows).final, rows))

    outputs = decode_examples(model, examples, 6, beams=2)
    for number, (example, output) in enumerate(zip(examples, outputs, strict=True)):
        source = torch.tensor([example.source])
        theirs = network(source, labels=torch.tensor([example.target])).logits[0]
        ours = logits(model.params)[rows["example_ids"] == number]
        np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)
        # Without its cache, so that the hooks see each token at its position.
        theirs = network.generate(source, max_new_tokens=6, num_beams=2, use_cache=False)
        assert output.ids == [token for token in theirs[0, 1:].tolist() if token != model.t5.end_id]
