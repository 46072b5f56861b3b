"""Any models on the same items, with paired intervals over those items."""

import itertools
import logging
from collections.abc import Sequence

import numpy as np
import pandas
from scipy import stats

from syntaxjax.config.catalogue import Catalogue, References
from syntaxjax.config.user_code import code_as_loaded
from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.errors import UserError, require_positive
from syntaxjax.eval_data.minimal_pairs.reader import PairData
from syntaxjax.evaluation.measurement import LazyModel, Measurement, select_measurements
from syntaxjax.evaluation.request import DATA_HELP, ProbeFiles, Request, files_by_probe, probe_names
from syntaxjax.evaluation.statistics import agresti_min, holm, verdict_of
from syntaxjax.evaluation.store import ResultStore
from syntaxjax.inference.pair_scores import PairScorer
from syntaxjax.inference.scoring import scoring_of
from syntaxjax.probes.base import with_help
from syntaxjax.probes.records import PROBES, ProbeRecord, differences, read_results
from syntaxjax.probes.results import NOT_COMPARABLE, Z_95, Result, effective_count, mean_accuracy
from syntaxjax.runs.loading import Model, ModelLike, load_model, require_model
from syntaxjax.storage.records import plain

log = logging.getLogger(__name__)

_NOTE = (
    "The intervals cover the choice of items. They do not cover the choice of seed, which can move "
    "a small model's score as much: to compare methods, run a study."
)
_COUNTS = ("ties", "non_finite", "sentences_with_unknown_tokens", "sentences_past_trained_length")


@with_help(DATA_HELP)
def compare(
    models: Sequence[ModelLike],
    pairs: PairData,
    *,
    limit: int | None = None,
    scoring: Sequence[str] = (),
    probes: str | Sequence[str] = (),
    treebank: TextData | None = None,
    text: TextData | None = None,
    counts: TextData | None = None,
    files: ProbeFiles = (),
    sentences: int | None = None,
    control: bool = False,
    order: str | None = None,
    columns: Sequence[str] = (),
    encoding: str = "utf-8",
    components: References = (),
) -> Result:
    """Scores models on the same minimal pairs, and gives their differences with 95% intervals.

    It returns `models`, each with its accuracy; the `differences` of each from each earlier one;
    and by `phenomena`, those from the first. A difference is `model` less `baseline`, and
    its verdict is after Holm's correction for the others in its list. Each result
    under `probes` says why it is `not_comparable` with the first model's, if it is not.

    Args:
        models: Two or more runs, checkpoints, or Hugging Face names or folders.
        pairs: Minimal pairs, such as BLiMP's data folder or a table. In Python, also a list or a
            DataFrame.
        limit: Use the first N pairs of each paradigm, and items of each subset in `files`; by
            default all.
        scoring: One for all models, or one for each; by default each model's own.
        probes: Further probes, such as `uas,structural`, whose headlines are shown side by side.
        treebank: Trees, for those probes.
        text: Text, for those probes.
        counts: A corpus to count tokens in, for those probes.
        sentences: How many sentences those probes read; by default all.
        control: Whether they also measure the controls that need a model, such as the untrained.
        components: Files of your own probes, and of any family or objective that a run needs.
    """
    if isinstance(models, str) or not isinstance(models, Sequence) or len(models) < 2:
        raise UserError("Name two models or more. For one, use `syntaxjax eval pairs`.")
    scorings = [scoring] if isinstance(scoring, str) else [*scoring] or [""]
    if len(scorings) not in (1, len(models)):
        raise UserError(f"Name one --scoring, or one for each of the {len(models)} models.")
    for model in models:
        require_model(model, components)
    require_positive(limit=limit)
    catalogue = Catalogue(components)
    files = files_by_probe(files, catalogue)
    request = Request(
        probes=probe_names(probes) or list(files),
        limit=limit,
        sentences=sentences,
        pairs=pairs,
        order=order,
        columns=columns,
        treebank=treebank,
        text=text,
        counts=counts,
        files=files,
        encoding=encoding,
    )
    opened, further = request.opened_pairs, _FurtherProbes(request, catalogue, control)
    groups = pandas.DataFrame(
        [(pair.phenomenon, pair.paradigm) for pair in opened], columns=["phenomenon", "paradigm"]
    )
    whole = _by_paradigm(groups)

    rows, correct = [], []
    for source, named_scoring in zip(models, itertools.cycle(scorings)):
        model = load_model(source, components=components)
        name = model.name if isinstance(source, Model) else str(source)
        log.info("Scoring %s.", name)
        convention = scoring_of(model, named_scoring or None)
        scorer = PairScorer(model, opened, convention)
        correct.append(np.fromiter((scored.correct for scored in scorer), bool))
        summary = scorer.summary()
        facts = {key: summary[key] for key in ("scoring", *_COUNTS)}
        facts |= {"word_order": str(model.reordering)} if model.reordering else {}
        rows.append({"model": name, **_accuracy(correct[-1], whole), **facts})
        with code_as_loaded():
            further.measure(model, name, named_scoring, is_in_memory=source is model)

    def difference(first: int, second: int, paradigms: Sequence[list[int]]) -> Result:
        names = {"model": rows[second]["model"], "baseline": rows[first]["model"]}
        return names | paired_difference(correct[second], correct[first], paradigms)

    values: Result = {"pairs": opened.count, "note": _NOTE}
    values |= {"partial": opened.partial} if opened.partial else {}
    values |= {"data": opened.name, "data_hash": opened.hash, "read": opened.read, "models": rows}
    values["differences"] = _with_verdicts(
        [
            difference(first, second, whole)
            for first, second in itertools.combinations(range(len(models)), 2)
        ]
    )
    values["phenomena"] = _with_verdicts(
        [
            {"phenomenon": phenomenon, **difference(0, number, _by_paradigm(its_pairs))}
            for phenomenon, its_pairs in groups.groupby("phenomenon")
            for number in range(1, len(models))
        ]
    )
    return plain(values | {"probes": further.rows})


class _FurtherProbes:
    """Runs the same probes on one model after another, and gathers a row for each result."""

    def __init__(self, request: Request, catalogue: Catalogue, control: bool) -> None:
        self._control, self._chosen = control, []
        if request.probes:
            self._chosen = select_measurements(request, catalogue, dataset=None, is_pretrained=True)
        self._stores: list[ResultStore] = []
        self._first_results: dict[str, ProbeRecord] = {}
        self._first_tokenizer, self._first_writes_text = "", False
        self.rows: list[Result] = []

    def measure(self, model: Model, name: str, scoring: str, is_in_memory: bool) -> None:
        store, lazy = ResultStore(None), LazyModel(model)
        # A model in memory may differ from its run's in more than its weights.
        if model.run and not is_in_memory:
            store.records = read_results(model.run.path / PROBES, model.run)
        if not self._stores:
            self._first_tokenizer = model.tokenizer.fingerprint
            self._first_writes_text = model.objective.writes_text
        for chosen in self._chosen:
            options = chosen.options | ({"scoring": scoring} if scoring else {})
            measurement = Measurement(chosen.probe, chosen.request, options, self._control)
            record = store.measure_or_load(measurement, lazy, others=self._stores)
            reason = self._why_not_comparable(record, model)
            self.rows.append({"model": name, **record.as_line(), NOT_COMPARABLE: reason})
        self._stores.append(store)

    def _why_not_comparable(self, record: ProbeRecord, model: Model) -> str:
        """With the first model's result, by the report's rule. Empty if they can be compared."""
        first = self._first_results.setdefault(record.probe, record)
        reasons = differences(record.values, first.values, record.comparable)
        reasons += {x.values[NOT_COMPARABLE] for x in (record, first) if NOT_COMPARABLE in x.values}
        # Trees and pairs are scored by word or by sentence, and so is text whose words are counted.
        reads_text = bool({"text", "counts"} & record.inputs.data.keys())
        scores_tokens = reads_text and "words" not in record.comparable
        if scores_tokens and model.tokenizer.fingerprint != self._first_tokenizer:
            reasons.append("another tokenizer")
        if model.objective.writes_text != self._first_writes_text:
            reasons.append("only one has a decoder")
        return "; ".join(reasons)


def _with_verdicts(rows: Sequence[Result]) -> list[Result]:
    """After Holm's correction for all these differences."""
    corrected = holm([row["p"] for row in rows])
    return [
        row | {"corrected_p": p, "verdict": verdict_of(row["difference"], p)}
        for row, p in zip(rows, corrected, strict=True)
    ]


def _by_paradigm(pairs: pandas.DataFrame) -> list[list[int]]:
    """The numbers of each paradigm's pairs."""
    return [rows.index.tolist() for _, rows in pairs.groupby("paradigm", sort=False)]


def _accuracy(correct: np.ndarray, paradigms: Sequence[list[int]]) -> Result:
    return mean_accuracy([correct[at].sum() for at in paradigms], list(map(len, paradigms)))


def paired_difference(
    correct: np.ndarray, baseline: np.ndarray, paradigms: Sequence[list[int]]
) -> Result:
    """Of the means over paradigms. Only the pairs on which the two models disagree count."""
    won = _accuracy(correct & ~baseline, paradigms)["accuracy"]
    lost = _accuracy(baseline & ~correct, paradigms)["accuracy"]
    count = effective_count(list(map(len, paradigms)))
    centre, error = agresti_min(won, lost, count)
    low, high = max(-1.0, centre - Z_95 * error), min(1.0, centre + Z_95 * error)
    return {
        "accuracy": _accuracy(correct, paradigms)["accuracy"],
        "baseline_accuracy": _accuracy(baseline, paradigms)["accuracy"],
        "difference": won - lost,
        "interval": [low, high],
        "p": 2 * stats.norm.sf(abs(centre) / error),
    }
