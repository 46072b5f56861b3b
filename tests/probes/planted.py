"""A tiny GPT-2 whose weights are set by hand, so that its circuit for agreement is known.

It reads sentences such as "the dogs near the old tree sleep .". The subject's embedding has its
number along `DIRECTION`: +1 for a plural, and -1 for a singular. The head `HEAD` attends from the
last noun to the subject, and copies that number, along the same direction. The output table reads
it there, so the verb of the right number gets `MARGIN` nats more than the other.

The other heads and the MLPs have random weights in a subspace of their own. They change every
prediction, but know nothing of number. The norms' epsilon is so large that they are linear.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import numpy as np
import tokenizers

import syntaxjax
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.models.families.gpt2 import Gpt2
from syntaxjax.models.networks import param_shapes
from syntaxjax.objectives.causal import Causal

LAYERS, HEADS, WIDTH = 3, 4, 32
HEAD = (1, 2)  # its block, and its place in the block
MARGIN = 4.0

#: By kind, each lemma's forms: the singular and then the plural.
_WORDS = {
    "start": [("<s>",)],
    "the": [("the",)],
    "subject": [(noun, f"{noun}s") for noun in ("dog", "cat", "bird", "girl", "king", "poet")],
    "preposition": [("near",), ("behind",)],
    "adjective": [("old",)],
    "place": [(noun, f"{noun}s") for noun in ("tree", "car", "wall", "lake")],
    "verb": [(f"{verb}s", verb) for verb in ("sleep", "sing", "run")],
    "stop": [(".",)],
}
_COMES_AFTER = {
    "start": (),
    "the": ("start", "preposition"),
    "subject": ("the",),
    "preposition": ("subject",),
    "adjective": ("the",),
    "place": ("the", "adjective"),
    "verb": ("place",),
    "stop": ("verb",),
}
_EPSILON = 1e8

# Orthonormal rows, at right angles to the vector of ones that LayerNorm removes.
_columns = np.c_[np.ones(WIDTH), np.random.default_rng(0).normal(size=(WIDTH, WIDTH - 1))]
_BASIS = np.linalg.qr(_columns)[0].T[1:]
DIRECTION = _BASIS[0]
_KIND = dict(zip(_WORDS, _BASIS[1:], strict=False))
_OTHER = _BASIS[1 + len(_WORDS) :]


class Example(NamedTuple):
    """The prefix ends at the last noun. `other_prefix` has the subject in the other number."""

    prefix: str
    verb: str
    other_prefix: str
    other_verb: str
    is_plural: bool

    @property
    def sentence(self):
        return f"{self.prefix} {self.verb} ."


@functools.cache
def planted_model():
    random = np.random.default_rng(1)

    def other(count, scale):
        """[count, D] random vectors in the subspace of the other heads."""
        return random.normal(0, scale, (count, len(_OTHER))) @ _OTHER

    vocabulary, inputs, outputs = {}, [], []
    for kind, lemmas in _WORDS.items():
        follows = sum(8 * _KIND[earlier] for earlier in _COMES_AFTER[kind])
        for forms in lemmas:
            read, written = other(1, 0.3)[0], other(1, 0.1)[0]
            for form, number in zip(forms, (-1, 1), strict=False):
                vocabulary[form] = len(vocabulary)
                inputs.append(_KIND[kind] + read + (kind == "subject") * number * DIRECTION)
                agrees = (kind == "verb") * number * MARGIN / 2 * DIRECTION
                outputs.append(follows + written + agrees)

    shape = syntaxjax.Architecture("gpt2", len(vocabulary), LAYERS, WIDTH, HEADS, WIDTH, 16, True)
    architecture = Gpt2().architecture(shape).replace(tie_embeddings=False, norm_epsilon=_EPSILON)

    def neutral(path, x):
        return np.full(x.shape, _EPSILON**0.5 if path[-1].key == "scale" else 0.0)

    params = jax.tree.map_with_path(neutral, param_shapes(architecture))
    body = params["body"]
    body["tokens"]["embedding"], params["output"]["embedding"] = np.array(inputs), np.array(outputs)
    body["positions"]["embedding"] = other(architecture.max_positions, 0.1)
    for block in body["blocks"].values():
        for name in ("query", "key", "value", "feedforward_in"):
            block[name]["kernel"] = other(WIDTH, 0.2).T
        for name in ("attention_out", "feedforward_out"):
            block[name]["kernel"] = other(WIDTH, 0.1)
    _plant_head(body["blocks"][HEAD[0]])

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<s>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = Tokenizer(backend, {"bos_token": "<s>", "eos_token": "<s>"})
    params = jax.tree.map(lambda x: jax.numpy.asarray(x, np.float32), params)
    return syntaxjax.Model("planted", architecture, Gpt2(), Causal(), params, tokenizer, 16)


def _plant_head(block):
    """The last noun attends to the subject, and every other token to the start token."""
    size = WIDTH // HEADS
    first = HEAD[1] * size
    query, key, value = (block[name]["kernel"] for name in ("query", "key", "value"))
    out = block["attention_out"]["kernel"]
    for kernel in (query, key, value, out.T):
        kernel[:, first : first + size] = 0
    query[:, first], key[:, first] = 100 * _KIND["place"], _KIND["subject"]
    block["query"]["bias"][first + 1], key[:, first + 1] = 50, _KIND["start"]
    value[:, first], out[first] = DIRECTION, DIRECTION


def examples(count, part="dev"):
    """Singular and plural subjects alternate. `train` and `dev` have no prefix in common."""
    places = [form for forms in _WORDS["place"] for form in forms]
    frames = list(itertools.product(_WORDS["subject"], ("near", "behind"), ("", "old "), places))
    random = np.random.default_rng(2)
    chosen = random.permutation(len(frames))[("train", "dev").index(part) :: 2]
    made = []
    for index in chosen:
        subjects, preposition, adjective, place = frames[index]
        prefixes = [f"the {noun} {preposition} the {adjective}{place}" for noun in subjects]
        verbs = _WORDS["verb"][random.integers(len(_WORDS["verb"]))]
        made += [
            Example(prefixes[n], verbs[n], prefixes[1 - n], verbs[1 - n], bool(n)) for n in (0, 1)
        ]
    assert count <= len(made)
    return made[:count]


def text(count, part="dev"):
    return [example.sentence for example in examples(count, part)]


def patching_rows(count, part="dev"):
    return [
        {
            "base": x.prefix,
            "source": x.other_prefix,
            "base_next": x.verb,
            "source_next": x.other_verb,
        }
        for x in examples(count, part)
    ]


def pairs(count, part="dev"):
    """`count` each of `agreement`, which needs the circuit, and `word_order`, which does not."""
    rows = []
    for example in examples(count, part):
        first, second, *rest = example.sentence.split()
        wrong = {
            "agreement": f"{example.prefix} {example.other_verb} .",
            "word_order": " ".join([first, rest[0], second, *rest[1:]]),
        }
        rows += [
            {"good": example.sentence, "bad": bad, "paradigm": name, "phenomenon": name}
            for name, bad in wrong.items()
        ]
    return rows


def write_trees(path, count, part="dev", tag_by_number=False):
    """CoNLL-U. With `tag_by_number`, every word's tag is the number of its sentence's subject."""
    blocks = []
    for example in examples(count, part):
        words = example.sentence.split()
        place, verb = len(words) - 2, len(words) - 1
        arcs = [("DET", 2, "det"), ("NOUN", verb, "nsubj"), ("ADP", place, "case")]
        arcs += [("DET", place, "det"), *[("ADJ", place, "amod")] * ("old" in words)]
        arcs += [("NOUN", 2, "nmod"), ("VERB", 0, "root"), ("PUNCT", verb, "punct")]
        lines = [f"# text = {example.sentence}"]
        for number, (word, (tag, head, relation)) in enumerate(zip(words, arcs, strict=True), 1):
            shown = ("SING", "PLUR")[example.is_plural] if tag_by_number else tag
            lines.append(f"{number}\t{word}\t_\t{shown}\t_\t_\t{head}\t{relation}\t_\t_")
        blocks.append("\n".join(lines) + "\n\n")
    path.write_text("".join(blocks))
    return path
