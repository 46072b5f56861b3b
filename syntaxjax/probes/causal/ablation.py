"""Ablation: does the model use the heads that track syntax, or those that a loss trained?

Shape letters: L layers, H heads.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from syntaxjax.config.catalogue import Catalogue, is_shipped
from syntaxjax.config.component import DEFINED
from syntaxjax.corpus.readers.passages import TextData, is_named
from syntaxjax.errors import UserError, require_choice, require_positive
from syntaxjax.eval_data.minimal_pairs.reader import PairData, PairFiles
from syntaxjax.inference.ablation import (
    REPLACEMENTS,
    SENTENCES_IN_MEAN,
    ablate,
    head_means,
    put_in,
)
from syntaxjax.inference.interventions import read_heads, select
from syntaxjax.inference.text import MissingData, Text, read_sentences
from syntaxjax.probes import plots
from syntaxjax.probes.attention.uas import tally_of
from syntaxjax.probes.base import Probe, with_help
from syntaxjax.probes.causal.effects import (
    EFFECT_HELP,
    EffectProbe,
    Score,
    ScoredItems,
    Scores,
    excess_headlines,
    measure_effects,
    save_effects,
)
from syntaxjax.probes.figure_files import figure_path
from syntaxjax.probes.results import NOT_COMPARABLE, Result, result, seeded
from syntaxjax.runs.loading import Model, ModelLike, load_model, with_interventions
from syntaxjax.runs.setup import losses_of
from syntaxjax.storage.paths import PathLike
from syntaxjax.storage.records import plain

Head = tuple[int, int]

_USUAL_SHARE = 0.1  # of all heads
_TRIES_FOR_A_DRAW = 20


@with_help(EFFECT_HELP)
def head_ablation(
    model: ModelLike,
    data: TextData | None = None,
    *,
    heads: str = "syntactic",
    count: int | None = None,
    ablate_with: str = "mean",
    pairs: PairData | None = None,
    probe: str | None = None,
    files: PathLike | None = None,
    limit: int | None = None,
    pairs_limit: int | None = None,
    treebank: TextData | None = None,
    treebank_limit: int = 1000,
    draws: int = 5,
    seed: int = 0,
    scoring: str | None = None,
    figure: PathLike | None = None,
    order: str | None = None,
    columns: Sequence[str] = (),
    encoding: str = "utf-8",
) -> Result:
    """What removing some heads does to the loss and the pairs, beside as many random heads.

    A change is the ablated model's score less the intact one's. Its `excess` is what it exceeds the
    random heads' mean change by. Random heads come from the same layers as far as those have
    others, and are never the chosen ones. Intervals cover the items, and not the draws.

    Args:
        heads: `syntactic`, those that name the most parents beyond fixed offsets; `trained`, those
            whose attention the run's losses read; or LAYER.HEAD, as in `2.3,4.1`.
        count: How many syntactic heads to remove; by default a tenth of all heads.
        ablate_with: `mean`, each head's mean output over `data`; or `zero`.
        probe: A further probe, whose headline is measured under each ablation too.
        files: That probe's data, if it reads files of its own.
        treebank: Trees to choose syntactic heads on; by default a dataset's training part.
        treebank_limit: How many of those to read.
    """
    require_choice("ablate_with", ablate_with, REPLACEMENTS)
    require_positive(count=count, draws=draws, treebank_limit=treebank_limit)
    require_positive(limit=limit, pairs_limit=pairs_limit)
    if files and not probe:
        raise UserError("--files is the data of a further probe. Name that with --probe.")
    random, path = seeded(seed), figure_path(figure)
    opened = None
    if is_named(pairs):
        opened = PairFiles.of(pairs, pairs_limit or limit, encoding, order, columns)
    items, model = ScoredItems(data, limit, opened, scoring, encoding), load_model(model)
    further = _FurtherProbe(probe, items, files) if probe else None

    rule = heads.strip().lower() if isinstance(heads, str) else ""
    if rule == "syntactic":
        trees = items.other_text(model, treebank, treebank_limit)
        chosen, choice = syntactic_heads(model, trees, count)
    elif count is not None:
        raise UserError("--count says how many syntactic heads to remove. Drop it, or --heads.")
    elif rule == "trained":
        chosen, choice = trained_heads(model)
    elif rule.isalpha():
        raise UserError(f"--heads is {heads}. Write syntactic, trained, or heads such as 2.3,4.1.")
    else:
        chosen, choice = read_heads(heads), {"chosen_by": "name"}
    shape = select(model, "heads", heads=chosen).shape  # refuses a head that does not exist
    controls = random_heads(chosen, shape.layers, shape.heads, draws, random)
    without = _ablator(model, ablate_with, items)

    def score(measured: Model) -> Scores:
        scores = items.scores(measured)
        if further:
            scores.overall["probe"], scores.facts["further_probe"] = further(measured), further.name
        return scores

    headlines, tables = measure_effects(score, model, without(chosen), list(map(without, controls)))
    settings = {
        "heads": _written(chosen),
        **choice,
        "ablate_with": ablate_with,
        "random_heads": list(map(_written, controls)),
    }
    if further and model.reordering and not further.probe.follows_word_order():
        settings[NOT_COMPARABLE] = f"the probe {probe} does not follow the model's word order"
    measured = result(model, headlines | settings | tables)
    if path:
        save_effects(measured, f"Ablating {plots.label(measured['heads'])}", "ablated", path)
    return measured


def _ablator(model: Model, ablate_with: str, items: ScoredItems) -> Callable[[list[Head]], Model]:
    """Like `ablate`, but the means are taken once for all the sets of heads."""
    if ablate_with == "zero":
        return functools.partial(ablate, model, replace_with="zero")
    sentences = read_sentences(model, items.data, limit=SENTENCES_IN_MEAN, encoding=items.encoding)
    means_of = functools.cache(lambda weights: head_means(weights, sentences))

    def without(heads: list[Head]) -> Model:
        selection = select(model, "heads", heads=heads)
        intervention = selection.intervention(
            "set to the mean", sentences, lambda weights: selection.edit(put_in, means_of(weights))
        )
        return with_interventions(model, [intervention])

    return without


def _written(heads: Sequence[Head]) -> str:
    return ",".join(f"{layer}.{head}" for layer, head in heads)


def syntactic_heads(model: Model, trees: Text, count: int | None) -> tuple[list[Head], Result]:
    """The best, and what a result says of the choice.

    A head's gain on a relation is how many more parents it names than the best fixed offset does,
    if any. So a head that only looks at the next word, and has a high UAS for that, gains nothing.
    """
    try:
        tally = tally_of(model, trees, "standard", all_words=False)
    except MissingData as error:
        raise MissingData(error.cause, "Name trees with --treebank, or name --heads.") from None
    hits_LH = gains_LH = np.zeros((model.architecture.layers, model.architecture.heads))
    for relation, credit in tally.heads.items():
        hits = credit.sum(axis=0).max(axis=0)  # in the better direction
        hits_LH = hits_LH + hits
        gains_LH = gains_LH + np.maximum(hits - tally.offsets[relation].sum(axis=0).max(), 0)
    ranked = sorted(np.ndindex(gains_LH.shape), key=lambda head: (-gains_LH[head], -hits_LH[head]))
    best = ranked[: count or max(1, round(_USUAL_SHARE * len(ranked)))]
    words = tally.all_words.sum()
    shares = {
        _written([(layer, head)]): {
            "uas": hits_LH[layer, head] / words,
            "beyond_offsets": gains_LH[layer, head] / words,
        }
        for layer, head in best
    }
    chosen_by = f"their attention to parents, in {tally.read['sentences']} other sentences"
    heads = sorted((layer, head) for layer, head in best)
    return heads, {"chosen_by": chosen_by, "chosen_heads": shares}


def trained_heads(model: Model) -> tuple[list[Head], Result]:
    """Those whose attention weights, or queries and keys, a loss of the model's run reads."""
    advice = "name the heads to remove, as in --heads 2.3,4.1."
    try:
        reads_by_loss = losses_of(model.run).reads if model.run else {}
    except UserError as error:
        raise UserError(f"{error} Or {advice}") from None
    layers, heads = model.architecture.layers, model.architecture.heads
    chosen, losses = set(), []
    for name, reads in reads_by_loss.items():
        if blocks := [*reads.attention, *reads.queries_and_keys]:
            read = itertools.product(blocks, range(heads) if reads.heads is None else reads.heads)
            chosen |= {(block % layers, head % heads) for block, head in read}
            losses.append(name)
    if not chosen:
        raise UserError(f"{model.unedited_name} has no loss that reads attention, so {advice}")
    return sorted(chosen), {"chosen_by": f"the loss {' and '.join(losses)}"}


def random_heads(
    chosen: Sequence[Head], layers: int, heads: int, draws: int, random: np.random.Generator
) -> list[list[Head]]:
    """Up to `draws` different sets. Each chosen head is matched by another of the nearest layer.

    Layers differ so much in what they do that a head of any layer would be no fair control.
    """
    others = [head for head in itertools.product(range(layers), range(heads)) if head not in chosen]
    if len(others) < len(chosen):
        raise UserError(
            f"{len(chosen)} of the model's {layers * heads} heads are chosen, which leaves too few "
            "for a control of as many others. Choose at most half, with --heads or --count."
        )
    sets: list[list[Head]] = []
    for _ in range(_TRIES_FOR_A_DRAW * draws):
        free, drawn = [others[index] for index in random.permutation(len(others))], []
        unmatched = [layer for layer, _ in chosen]
        for distance in range(layers):  # every layer gets its own heads before any borrows
            for layer in list(unmatched):
                if match := next((x for x in free if abs(x[0] - layer) == distance), None):
                    free.remove(match)
                    unmatched.remove(layer)
                    drawn.append(match)
        if sorted(drawn) not in sets:
            sets.append(sorted(drawn))
        if len(sets) == draws:
            break
    return sets


class _FurtherProbe:
    """Gives another probe's headline on a model."""

    def __init__(self, name: str, items: ScoredItems, files: PathLike | None) -> None:
        # A published model has no catalogue, so a user's probe is found among those defined.
        defined = [cls for cls in DEFINED if issubclass(cls, Probe) and not is_shipped(cls)]
        newest = {cls.name: cls for cls in defined}
        self.probe = probe = (newest.get(name) or Catalogue().find(Probe, name, "--probe"))()
        if not (probe.headline and probe.reads_weights):
            raise UserError(
                f"The probe {name} has no headline to measure on a model. Name another."
            )
        if files and "files" not in probe.needs:
            raise UserError(f"The probe {name} reads no files of its own. Drop --files.")
        self._key, self.name = probe.headline.key, f"{name}: {probe.headline.key}"

        options: Result = {"limit": items.limit, "encoding": items.encoding, "control": False}
        options |= {"scoring": items.scoring} if items.scoring else {}
        data = {"text": items.data, "treebank": items.data, "pairs": items.pairs, "files": files}
        for kind in data.keys() & set(probe.needs):
            if kind in ("pairs", "files") and kind in probe.required_data and data[kind] is None:
                raise UserError(f"The probe {name} needs data. Name it with --{kind}.")
            options["data"] = data[kind]
        takes = inspect.signature(probe.measure).parameters
        self._options = {key: value for key, value in options.items() if key in takes}

    def __call__(self, model: Model) -> Score:
        values = plain(self.probe.measure(model, **self._options))
        return Score.of(values[self._key], values.get("jackknife"))


class Ablation(EffectProbe):
    """Whether the model uses its syntactic heads."""

    name = "ablation"
    measure = staticmethod(head_ablation)
    also_reads = ("pairs", "treebank")
    headline, *further_headlines = excess_headlines(
        "Ablation", "Random heads", "loss", "accuracy", "margin"
    )

    def methods_sentences(self, result: Mapping[str, Any]) -> Iterator[str]:
        value = "their mean output" if result["ablate_with"] == "mean" else "zero"
        yield (
            f"Ablation set {len(result['heads'].split(','))} of a model's heads to {value}. They "
            f"were chosen by {result['chosen_by']}. The control is the mean over "
            f"{len(result['random_heads'])} sets of as many other heads, from the nearest layers."
        )
