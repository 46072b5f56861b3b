"""Linear probes for a word's tag and relation, with control tasks (Hewitt and Liang, 2019).

Shape letters: L layers with the embeddings, W words, D width, C classes, K task and control.
"""

import collections
import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.inference.hidden_states import WordStates
from syntaxjax.losses.cross_entropy import cross_entropy
from syntaxjax.models.architecture import Params
from syntaxjax.probes.base import Headline, with_help
from syntaxjax.probes.plots import ArmResults, Plot, by_layer
from syntaxjax.probes.representations import fitting
from syntaxjax.probes.results import Result, controlled, ratio_interval, ratio_jackknife, seeded
from syntaxjax.runs.loading import Model, ModelLike, load_model

_RATE = 0.2
#: The name of each kind of label in a result, and in `WordStates`.
_KINDS = {"relation": "relations", "tag": "tags"}
_MISSING = -1


class _Labels:
    """One kind of label, as the training sentences have it."""

    def __init__(self, attribute: str, sentences: Iterable[WordStates], seed: int) -> None:
        self._attribute, self._seed = attribute, seed
        by_word: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for sentence in sentences:
            for form, label in zip(sentence.forms, self._names(sentence), strict=True):
                if label:
                    by_word[form.lower()][label] += 1
        counts = sum(by_word.values(), collections.Counter[str]())
        #: By name, from the commonest. Any other gets the next number, and is never predicted.
        self.numbers = {label: number for number, (label, _) in enumerate(counts.most_common())}
        self._cumulative = np.cumsum(sorted(counts.values(), reverse=True)) / max(1, counts.total())
        self._usual = {word: self.numbers[n.most_common(1)[0][0]] for word, n in by_word.items()}

    def _names(self, sentence: WordStates) -> list[str]:
        return [label.lower() for label in getattr(sentence, self._attribute)]

    def of(self, sentence: WordStates) -> np.ndarray:
        """[3, W] the true labels, the control task's, and each word type's commonest."""
        unseen, words = len(self.numbers), [form.lower() for form in sentence.forms]
        names = self._names(sentence)
        true = [self.numbers.get(name, unseen) if name else _MISSING for name in names]
        control = np.searchsorted(self._cumulative, [_draw(word, self._seed) for word in words])
        labels = np.array([true, control, [self._usual.get(word, 0) for word in words]])
        return np.where(labels[0] == _MISSING, _MISSING, labels)


@functools.lru_cache(maxsize=1 << 16)
def _draw(word: str, seed: int) -> float:
    """Uniform in [0, 1), and the same wherever the word occurs."""
    return int.from_bytes(hashlib.sha256(f"{seed} {word}".encode()).digest()[:6]) / 2**48


@with_help(fitting.FITTING_HELP)
def linear_probes(
    model: ModelLike,
    data: TextData | None = None,
    *,
    limit: int | None = None,
    train: TextData | None = None,
    train_limit: int | None = None,
    control: bool = False,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Result:
    """Logistic regression from a word's state to its relation and to its tag, in each layer.

    The control task gives each word type a random label, drawn as often as the true ones occur.
    Selectivity is the accuracy less that on the control task: a probe that only memorises words
    has little. `word_floor` gives each word the label that it has most often in training. The
    figures are those of the `layer` that is best on validation sentences.

    Args:
        seed: The seed of the control tasks and of the batches.
    """
    seeded(seed)  # checked before the slow part
    model = load_model(model)
    splits = fitting.Splits(model, data, limit, train, train_limit, encoding)

    def measure(model: Model) -> Result:
        with splits.states(model) as states:
            kinds = {kind: _Labels(name, states.train, seed) for kind, name in _KINDS.items()}
            kinds = {kind: labels for kind, labels in kinds.items() if labels.numbers}
            params = _fitted(states, kinds, seed)
            values: Result = {"relation_accuracy": None}
            layers = [{"layer": number} for number in range(states.layers)]
            for kind, labels in kinds.items():
                overall, of_layers = _scored(states, labels, params[kind])
                values |= {f"{kind}_{name}": value for name, value in overall.items()}
                for number, layer in enumerate(layers):
                    layer |= {f"{kind}_{name}": of_layers[name][number] for name in of_layers}
        values["interval"] = values.pop("relation_interval", None)  # the headline's
        values["jackknife"] = values.pop("relation_jackknife", [])
        values.pop("tag_jackknife", None)
        return values | states.read | {"per_layer": layers}

    keys = [f"{kind}_{name}" for kind in _KINDS for name in ("accuracy", "selectivity")]
    return controlled(model, measure, control, *keys, "per_layer")


def _fitted(states: fitting.States, kinds: dict[str, _Labels], seed: int) -> Params:
    """For each kind, the classifiers of the true task and of the control, side by side."""

    def targets(sentences: Sequence[WordStates]) -> fitting.Targets:
        padded = {}
        for kind, labels in kinds.items():
            both = np.concatenate([labels.of(sentence)[:2].T for sentence in sentences])
            padding = (0, fitting.WORDS_IN_A_BATCH - len(both)), (0, 0)
            padded[kind] = np.pad(both, padding, constant_values=_MISSING).astype(np.int32)
        return padded

    params = {
        kind: {
            "weights": np.zeros((states.layers, states.width, 2 * len(labels.numbers)), np.float32),
            "bias": np.zeros((states.layers, 1, 2 * len(labels.numbers)), np.float32),
        }
        for kind, labels in kinds.items()
    }
    return states.fit(_loss, params, targets, _RATE, seeded(seed))


def _logits(params: Params, hidden_LWD: Any) -> Any:
    """[L, W, K, C]. The bias is scaled to learn as fast as all the weights together."""
    logits = hidden_LWD @ params["weights"] + params["bias"] * hidden_LWD.shape[-1] ** 0.5
    return logits.reshape(*logits.shape[:2], 2, -1)


def _loss(params: Params, hidden_LWD: jax.Array, targets: fitting.Targets) -> jax.Array:
    total = jnp.float32(0)
    for kind, labels_WK in targets.items():
        logits = _logits(params[kind], hidden_LWD)
        total += cross_entropy(logits, jnp.broadcast_to(labels_WK, logits.shape[:-1])).sum()
    return total


def _scored(
    states: fitting.States, labels: _Labels, params: Params
) -> tuple[dict[str, float | list[float] | None], dict[str, np.ndarray]]:
    """The figures of the best layer, and [L] those of every layer."""

    def counted(sentences: Iterable[WordStates]) -> list[np.ndarray]:
        """By sentence: [L, K] right answers, the labelled words, and those of the word floor."""
        rows = []
        for sentence in sentences:
            true, control, usual = labels.of(sentence)
            guesses = _logits(params, states.standardised(sentence)).argmax(axis=-1)
            right = (guesses == np.stack([true, control], axis=1)).sum(axis=1)
            is_labelled = true != _MISSING
            rows.append((right, is_labelled.sum(), np.sum((usual == true) & is_labelled)))
        return list(map(np.array, zip(*rows, strict=True)))

    best = int(np.argmax(counted(states.validation)[0].sum(axis=0)[:, 0]))
    right, words, by_word = counted(states.test)
    total = words.sum() or np.nan
    accuracy, control = right.sum(axis=0).T / total
    selectivity = accuracy - control
    of_layers = {"accuracy": accuracy, "control_accuracy": control, "selectivity": selectivity}
    hits, control_hits, counts = map(states.test.with_copies_summed, (*right[:, best].T, words))
    overall = {name: values[best] for name, values in of_layers.items()} | {
        "interval": ratio_interval(hits, counts),
        "jackknife": ratio_jackknife(hits, counts),
        "selectivity_interval": ratio_interval(hits - control_hits, counts),
        "word_floor": by_word.sum() / total,
        "layer": best,
        "words": words.sum(),
    }
    return overall, of_layers


class LinearProbes(fitting.FittedProbe):
    """Linear probes for tags and relations, with their selectivity."""

    name = "linear"
    measure = staticmethod(linear_probes)
    headline = Headline(
        key="relation_accuracy",
        label="Linear probe for relations (%)",
        scale=100,
        digits=1,
        control="relation_word_floor",
        control_label="Each word's commonest relation",
    )
    better = {"relation_accuracy": "higher"}
    comparable = ("relation_words",)
    rank = 23
    version = 2

    def figures(self, arms: Sequence[ArmResults]) -> Iterator[Plot]:
        for kind in (kind for kind in _KINDS if all(f"{kind}_layer" in arm.first for arm in arms)):
            axes = by_layer(arms, f"Selectivity for {kind}s (points)", key=f"{kind}_selectivity")
            caption = (
                f"A linear probe's accuracy on {kind}s, less that on its control task: the mean "
                "and the range over seeds."
            )
            yield Plot(f"{kind}_selectivity_by_layer", caption, axes)
