"""Each patch beside a hook in transformers, one item and one site at a time."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import syntaxjax
from syntaxjax.models.families.gpt_neox import GptNeox
from syntaxjax.models.networks import initial_params

pytestmark = pytest.mark.slow

# The tokenizer splits the rare words, so base and source differ in their numbers of tokens.
ROWS = [
    ("The dog near the zebras", "The quokkas near the river", "sleeps", "jumble"),
    ("The quokkas near the river", "The dog near the zebras", "jumble", "sleeps"),
    ("A teacher", "The teachers", "sleeps", "jumble"),
]
#: A model's blocks, and the projection of a block's heads.
MODULES = {
    "causal": ("transformer.h", "attn.c_proj"),
    "rotary": ("gpt_neox.layers", "attention.dense"),
    "masked": ("{}.encoder.layer", "attention.output.dense"),
    "step": ("encoder.block", "layer.0.SelfAttention.o"),
}


class Hooks:
    def __init__(self, request, name, folder):
        import transformers

        model = request.getfixturevalue("causal" if name == "rotary" else name)
        if name == "rotary":
            shape = syntaxjax.Architecture("gpt_neox", model.tokenizer.size, 2, 32, 2, 32, 64, True)
            architecture = GptNeox().architecture(shape).for_inference()
            params = jax.jit(initial_params, static_argnums=0)(architecture, jax.random.key(0))
            model = dataclasses.replace(
                model, architecture=architecture, family=GptNeox(), params=params, run=None
            )
        random = np.random.default_rng(0)
        noisy = jax.tree.map(lambda x: x + random.normal(0, 0.2, x.shape).astype("f"), model.params)
        self.model, self.name = dataclasses.replace(model, params=noisy), name
        kind = {"masked": "MaskedLM", "step": "Seq2SeqLM"}.get(name, "CausalLM")
        exported = syntaxjax.export(self.model, folder)[0]
        loader = getattr(transformers, f"AutoModelFor{kind}")
        self.network = loader.from_pretrained(exported, dtype="float32").eval()
        path, self.heads_path = MODULES[name]
        self.blocks = self.network.get_submodule(path.format(self.network.base_model_prefix))

    def ids(self, text):
        return self.model.tokenizer.encode([text])[0].ids

    def last_token(self, text, word):
        return len(self.ids(" ".join(text.split()[:word]))) - (self.name == "step")

    def run(self, text, earlier, layer, edit, of_heads):
        """The next token's log-probabilities, with the site's [T, D] array edited."""
        import torch

        def edited(x):
            return edit(x[0].clone())[None]

        if layer < len(self.blocks):
            module = self.blocks[layer].get_submodule(self.heads_path if of_heads else "")
            hook = module.register_forward_pre_hook(lambda _, xs: (edited(xs[0]), *xs[1:]))
        else:
            hook = self.blocks[-1].register_forward_hook(
                lambda _, xs, y: (edited(y[0]), *y[1:]) if isinstance(y, tuple) else edited(y)
            )
        special, ids, options = self.model.tokenizer.special, self.ids(text) + earlier, {}
        if self.name == "step":
            ids, at = [*ids, special("mask"), special("end")], 1
            options["decoder_input_ids"] = torch.tensor([[special("pad"), special("mask")]])
        elif self.name == "masked":
            ids, at = [special("start"), *ids, *[special("mask")] * 3, special("end")], -4
        else:
            ids, at = [special("start"), *ids], -1
        with hook:
            return self.network(torch.tensor([ids]), **options).logits[0, at].log_softmax(-1)

    def log_odds(self, row, layer, word=None, head=None, direction=None, gradient=False):
        import torch

        base, source, *next_words = row
        share = torch.tensor(0.0 if gradient else 1.0, requires_grad=True)
        size, total = self.model.architecture.head_size, 0
        columns = slice(None) if word else slice(head * size, (head + 1) * size)

        def places(text, x):
            if word:
                return [self.last_token(text, word)]
            ends = [self.last_token(text, n + 1) for n in range(len(text.split()))]
            return [*ends, *range(ends[-1] + 1, len(x))]

        for sign, next_word in zip((-1, 1), next_words, strict=True):
            tokens = self.ids(f"{base} {next_word}")[len(self.ids(base)) :]
            for count, token in enumerate(tokens):
                kept = []

                def keep(x, kept=kept):
                    kept.append(x[places(source, x), columns].detach())
                    return x

                def patch(x, kept=kept):
                    change = kept[0] - x[places(base, x), columns].detach()
                    if direction is not None:
                        change = change @ torch.tensor(np.outer(direction, direction))
                    x[places(base, x), columns] += share * change
                    return x

                _, before, after = (
                    self.run(text, tokens[:count], layer, edit, not word)
                    for text, edit in ((source, keep), (base, lambda x: x), (base, patch))
                )
                total += sign * (after - before)[token]
        return (torch.autograd.grad(total, share)[0] if gradient else total).item()


@pytest.mark.parametrize(
    ("name", "gradient"), [("rotary", False), ("masked", False), ("step", False), ("causal", True)]
)
def test_log_odds_equal_those_under_hooks(request, tmp_path, name, gradient):
    hooks, items = Hooks(request, name, tmp_path / "model"), tmp_path / "items.jsonl"
    rows = ROWS[::2]
    result = syntaxjax.activation_patching(
        hooks.model, rows, heads=True, gradient=gradient, items=items, control=False
    )
    assert result["tasks"]["rows"]["items_with_split_next_words"] == 2
    assert hooks.last_token(rows[1][0], 1) != hooks.last_token(rows[1][1], 1)
    lines = [json.loads(line) for line in items.read_text().splitlines()]
    layers, heads = hooks.model.architecture.layers, hooks.model.architecture.heads
    assert len(lines) == (layers + 1) * (5 + 2) + 2 * layers * heads
    expected = [
        hooks.log_odds(rows[x["row"] - 1], x["layer"], x.get("word"), x.get("head"), None, gradient)
        for x in lines
    ]
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose([x["log_odds"] for x in lines], expected, atol=2e-4, rtol=0)


def test_a_directions_log_odds_equal_those_under_hooks(request, tmp_path):
    hooks, file = Hooks(request, "causal", tmp_path / "model"), tmp_path / "directions.npz"
    result = syntaxjax.causal_direction(hooks.model, ROWS, layers=[1], steps=3, directions=file)
    assert (result["items"], result["items_fitted"]) == (2, 1)
    for method, key in (("das", "log_odds"), ("mean", "mean_log_odds")):
        (directions,) = np.load(file)[f"rows/{method}"]
        expected = [
            np.mean([hooks.log_odds(row, 1, word, direction=direction) for row in ROWS[:2]])
            for word, direction in enumerate(directions, 1)
        ]
        assert np.abs(expected).max() > 1e-2
        np.testing.assert_allclose([x[key] for x in result["words"]], expected, atol=2e-4, rtol=0)
