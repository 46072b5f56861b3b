"""Fine-tuning a T5, with STEP's tunable prefix or without: training, decoding and scoring."""

import collections
import dataclasses
import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from syntaxjax.errors import UserError, require_choice, require_positive
from syntaxjax.eval_data.source_target import SourceTarget, SourceTargetRows
from syntaxjax.eval_data.tables import column_name
from syntaxjax.finetuning.seeds import (
    PREDICTIONS,
    local_mesh,
    loop_settings,
    refuse_scoring_on_training_rows,
    require_seeds,
    run_seeds,
    tuning_inputs,
    tuning_trainer,
)
from syntaxjax.finetuning.seq2seq_tasks import OWN, SETTINGS, TaskData, TaskFiles, TaskSplits, draw
from syntaxjax.inference.generation import MAX_TOKENS, decode_examples, require_fits
from syntaxjax.models.architecture import Params
from syntaxjax.probes.results import Result, jackknife, result
from syntaxjax.runs.export import export
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.step.examples import FixedSource
from syntaxjax.step.metrics import Malformed, Scores, scored_text
from syntaxjax.step.packing import Example, pair_example
from syntaxjax.step.task import EMBEDDINGS, Seq2SeqPipeline, Seq2SeqTask, layout_for
from syntaxjax.step.transformations import PREFIX_LENGTH, Rules, initial_prefix
from syntaxjax.storage.paths import PathLike
from syntaxjax.storage.records import read_records, write_records
from syntaxjax.training.loop import Callback, fit
from syntaxjax.training.optimizer import Optimizer, adafactor, rate_schedule

log = logging.getLogger(__name__)

_DROPOUT = 0.1
_ALL_OF_T5 = ("body", "decoder", "output")


@dataclasses.dataclass(frozen=True)
class _Recipe:
    limit: int | None
    test_limit: int | None
    epochs: int
    scored_epochs: int
    batch_size: int
    learning_rate: float
    prefix_learning_rate: float
    max_tokens: int
    prefix_length: int
    prefix_only: bool
    freeze_embeddings: bool


class Generation(TypedDict):
    """A line of predictions.jsonl."""

    source: str
    target: str
    category: str
    scored_target: str  # the target, tokenised and decoded
    prediction: str
    cut: bool  # whether it reached `max_tokens`
    epoch: int


def finetune_seq2seq(
    model: ModelLike,
    data: SourceTargetRows,
    out: PathLike,
    *,
    task: str | None = None,
    test: SourceTargetRows | None = None,
    dev: SourceTargetRows | None = None,
    columns: Sequence[str] = (),
    arities: PathLike | None = None,
    rules: str | Rules | None = None,
    seeds: Sequence[int] = (0,),
    limit: int | None = None,
    test_limit: int | None = None,
    epochs: float | None = None,
    scored_epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float = 1e-4,
    prefix_learning_rate: float = 10.0,
    prefix_length: int | None = None,
    prefix_only: bool = False,
    freeze_embeddings: bool | None = None,
    max_tokens: int | None = None,
    encoding: str = "utf-8",
) -> Result:
    """Trains with Adafactor, decodes greedily and scores. Calling again resumes.

    What is None takes the paper's value for the task and the model; docs/step.md lists them. Each
    seed draws its own `limit` training pairs. The score is the mean over the last `scored_epochs`
    or, with `dev`, that of the epoch that is best on dev.

    Args:
        model: A run, `RUN/checkpoints/STEP`, or a Hugging Face name or folder.
        data: A task's folder; or your own rows, in a file, a list or a DataFrame.
        out: A new folder, or this fine-tuning's own.
        task: chunking, passivisation, verb_emphasis, adjective_emphasis, slog, cogs, atis or
            transformation; by default your own rows.
        test: The rows to score.
        dev: Rows on which the best epoch is chosen.
        columns: The source's, the target's and any category's column.
        arities: For `atis`, a table with the columns symbol and arity.
        rules: For `transformation`; by default each seed draws its own.
        seeds: One run is made for each. Finished runs of other seeds stay in the folder.
        limit: The training pairs that each seed draws.
        test_limit: Score a fixed random sample of N rows.
        epochs: Passes over the training rows; by default the task's.
        scored_epochs: The last epochs whose scores are averaged; by default the task's.
        batch_size: Rows in one update; by default the task's.
        learning_rate: The learning rate of all weights but the prefix.
        prefix_learning_rate: The prefix's learning rate.
        prefix_length: Vectors in the tuned prefix; by default 10 for a STEP model, and else 0.
        prefix_only: Tune nothing but the prefix.
        freeze_embeddings: Whether the embeddings stay as they are; by default as in pre-training.
        max_tokens: The longest output; by default 256, or the longest target if that is more.
        encoding: The encoding of the input files.
    """
    name = column_name(task or OWN).replace("passivization", "passivisation")
    require_choice("A T5's task", name, SETTINGS)
    require_positive(limit=limit, test_limit=test_limit, epochs=epochs, batch_size=batch_size)
    require_positive(scored_epochs=scored_epochs, max_tokens=max_tokens)
    require_positive(learning_rate=learning_rate, prefix_learning_rate=prefix_learning_rate)
    require_seeds(seeds)
    if (epochs or 0) % 1 or (prefix_length or 0) < 0:
        raise UserError("A T5's epochs and prefix_length must be whole numbers, and not negative.")
    model, paper = load_model(model), SETTINGS[name]
    model.require_unedited("fine-tuning would train and save the weights without it")
    facts, epochs = model.step_facts, int(epochs or paper.epochs)
    usual_length = model.t5.tuned_prefix or min(PREFIX_LENGTH, facts.get("max_rules", 0))
    frozen = (
        facts.get("frozen_embeddings", False) if freeze_embeddings is None else freeze_embeddings
    )
    task_files = TaskFiles(data, test, dev, columns, arities, rules, encoding)
    task_data = task_files.read(name, facts.get("max_rules", PREFIX_LENGTH))
    recipe = _Recipe(
        limit=limit or paper.shots,
        test_limit=test_limit,
        epochs=epochs,
        scored_epochs=min(epochs, scored_epochs or paper.scored_epochs),
        batch_size=batch_size or paper.batch_size,
        learning_rate=learning_rate,
        prefix_learning_rate=prefix_learning_rate,
        max_tokens=max_tokens or max(MAX_TOKENS, _longest_target(model, task_data.splits(0))),
        prefix_length=usual_length if prefix_length is None else prefix_length,
        prefix_only=prefix_only,
        freeze_embeddings=frozen,
    )
    if prefix_only and not recipe.prefix_length:
        raise UserError(f"{model.name} has no prefix to tune. Give it one with --prefix_length.")
    tuning = _Sequences(model, name, task_data, recipe)
    for seed in seeds:
        tuning.check(seed, out)  # so that no mistake waits for the end of a training
    return run_seeds(out, [tuning], seeds, lambda results: result(model, results[name]))


def _longest_target(model: Model, splits: TaskSplits) -> int:
    """In tokens, of the rows that may be scored. An output that is cut sooner cannot be right."""
    pairs = [*(splits.test or splits.train), *splits.dev]
    return max(len(pair_example(model.tokenizer, pair, 0).target) for pair in pairs)


@dataclasses.dataclass
class _Sequences:
    model: Model
    name: str
    data: TaskData
    recipe: _Recipe

    def inputs(self) -> dict[str, object]:
        # The rows that a seed draws are a function of these, whichever seeds are asked for.
        whole = self.data.splits(0)
        rows = [[pair[:3] for pair in part] for part in (whole.train, whole.test, whole.dev)]
        sizes, recipe = list(map(len, rows)), dataclasses.asdict(self.recipe)
        return tuning_inputs(self.model, self.model.params, [rows], sizes, recipe)

    def _drawn(self, seed: int) -> TaskSplits:
        return draw(self.data.splits(seed), self.recipe.limit, self.recipe.test_limit, seed)

    def _splits(self, seed: int) -> TaskSplits:
        """A published task is scored on all its rows; any other on those not trained on."""
        splits = self._drawn(seed)
        if self.name != OWN:
            return splits
        test, dev = (_unseen(pairs, splits) or list(pairs) for pairs in (splits.test, splits.dev))
        return splits._replace(test=test, dev=dev)

    def _examples(self, pairs: Sequence[SourceTarget]) -> list[Example]:
        tokenizer = self.model.tokenizer
        return [pair_example(tokenizer, pair, self.recipe.prefix_length) for pair in pairs]

    def check(self, seed: int, out: PathLike) -> None:
        """Refuses rows that this seed could not train on or score."""
        splits = self._splits(seed)
        for flag, held_out in (("--test", splits.test), ("--dev", splits.dev)):
            if self.name == OWN and held_out and not _unseen(held_out, splits):
                refuse_scoring_on_training_rows(out, self.name, flag)
        pairs = [*splits.train, *splits.test, *splits.dev]
        for pair, example in zip(pairs, self._examples(pairs), strict=True):
            require_fits(self.model, example, pair.place)
            try:
                if self.name in ("slog", "cogs", "atis"):
                    self.data.scorer([""], [scored_text(self.model.tokenizer, example.target)])
            except Malformed as error:
                raise UserError(f"{pair.place}: the target does not parse: {error}.") from None

    def train(self, seed: int, folder: Path, dtype: str) -> list[Generation]:
        model, recipe, splits = self.model, self.recipe, self._splits(seed)
        architecture = model.t5.replace(
            dropout=_DROPOUT, attention_dropout=_DROPOUT, tuned_prefix=recipe.prefix_length
        )
        frozen: tuple[str, ...] = EMBEDDINGS if recipe.freeze_embeddings else ()
        frozen = _ALL_OF_T5 if recipe.prefix_only else frozen
        mesh = local_mesh()
        source = FixedSource(self._examples(splits.train), recipe.batch_size, seed)
        pipeline = Seq2SeqPipeline(source, layout_for(source, mesh), architecture.padding_id)
        task = Seq2SeqTask(pipeline, architecture, frozen)
        start = {name: weights for name, weights in model.params.items() if name != "prefix"}
        start |= initial_prefix(model.params, model.step_facts, recipe.prefix_length)
        faster = {"prefix": recipe.prefix_learning_rate / recipe.learning_rate}
        optimizer = Optimizer(adafactor(faster), rate_schedule(recipe.learning_rate))

        def evaluate(step: int, params: Params) -> Iterator[Scores]:
            epoch, params = step // source.steps_per_epoch, mesh.gather(params)
            origin = {"from": Path(model.name).name, "task": self.name, "epoch": epoch}
            facts = {**model.step_facts, "finetuned": origin | {"rules": splits.rules}}
            tuned = dataclasses.replace(
                model, architecture=architecture, params=params, step_facts=facts, run=None
            )
            yield from self._after_epoch(tuned, splits, epoch, folder)

        steps, every = recipe.epochs * source.steps_per_epoch, source.steps_per_epoch
        settings = loop_settings(steps, [Callback(range(every, steps + 1, every), evaluate)])
        (folder / "epochs").mkdir(parents=True, exist_ok=True)
        trainer = tuning_trainer(task, optimizer, seed, mesh, dtype)
        fit(trainer, settings, folder, pretrained=start)
        return self._predict(load_model(folder / "model"), splits.test)

    def _after_epoch(
        self, tuned: Model, splits: TaskSplits, epoch: int, folder: Path
    ) -> Iterator[Scores]:
        """Saves the predictions that count, and the model if it is the last or the best so far."""
        keep = epoch == self.recipe.epochs
        if splits.dev or epoch in self._earlier_scored_epochs(splits):
            part = "dev" if splits.dev else "test"
            records = self._predict(tuned, splits.dev or splits.test)
            write_records(_file(folder, epoch, part), records)
            yield {f"{part}_{name}": value for name, value in self._score(records).items()}
        if splits.dev:
            so_far = (read_records(_file(folder, n, "dev")) for n in range(1, epoch + 1))
            headlines = [next(iter(self._score(records).values())) for records in so_far]
            keep = headlines[-1] >= max(headlines)
        if keep:
            newer = folder / "model.new"  # written first, so that a full disk loses neither
            shutil.rmtree(newer, ignore_errors=True)
            export(tuned, newer)
            shutil.rmtree(folder / "model", ignore_errors=True)
            newer.rename(folder / "model")

    def _earlier_scored_epochs(self, splits: TaskSplits) -> range:
        last = self.recipe.epochs
        return range(0) if splits.dev else range(last - self.recipe.scored_epochs + 1, last)

    def _predict(self, tuned: Model, pairs: Sequence[SourceTarget]) -> list[Generation]:
        examples, tokenizer = self._examples(pairs), self.model.tokenizer
        outputs = decode_examples(tuned, examples, self.recipe.max_tokens)
        return [
            Generation(
                source=pair.source,
                target=pair.target,
                category=pair.category,
                scored_target=scored_text(tokenizer, example.target),
                prediction=scored_text(tokenizer, output.ids),
                cut=output.cut,
                epoch=tuned.step_facts["finetuned"]["epoch"],
            )
            for pair, example, output in zip(pairs, examples, outputs, strict=True)
        ]

    def _score(self, records: Sequence[Any], category: str | None = None) -> Scores:
        rows = [record for record in records if category in (None, record["category"])]
        return self.data.scorer([r["prediction"] for r in rows], [r["scored_target"] for r in rows])

    def _jackknife(self, epochs: Sequence[Sequence[Any]]) -> list[float]:
        """Of one seed's headline. That is a mean over rows, so only those left out are scored."""
        count = len(epochs[0])

        def total(rows: Sequence[int]) -> float:
            scores = _mean([self._score([records[row] for row in rows]) for records in epochs])
            return len(rows) * next(iter(scores.values()))

        def headline(kept: np.ndarray) -> float:
            return (whole - total(np.delete(np.arange(count), kept).tolist())) / len(kept)

        whole = total(range(count))
        return jackknife(headline, count)

    def summary(self, folders: Mapping[int, Path]) -> Result:
        scores, counts, copies, jackknives = {}, {}, [], []
        by_category = collections.defaultdict(list)
        for seed, folder in folders.items():
            splits = self._splits(seed)
            earlier = [_file(folder, n, "test") for n in self._earlier_scored_epochs(splits)]
            scored = {pair.source for pair in splits.test}
            epochs = [
                [record for record in read_records(file) if record["source"] in scored]
                for file in (*earlier, folder / PREDICTIONS)
            ]
            final = epochs[-1]
            scores[f"seed {seed}"] = _mean([self._score(records) for records in epochs])
            jackknives.append(self._jackknife(epochs))
            counts[f"seed {seed}"] = self._counts(seed, splits, final)
            sources = [
                scored_text(self.model.tokenizer, e.source) for e in self._examples(splits.test)
            ]
            copies.append(self.data.scorer(sources, [record["scored_target"] for record in final]))
            if any(categories := {record["category"] for record in final}):
                for name in categories:
                    by_epoch = [self._score(records, name) for records in epochs]
                    by_category[name or "(none)"].append(_mean(by_epoch))

        mean = _mean(list(scores.values()))
        headline = next(iter(mean))
        headlines = [of_seed[headline] for of_seed in scores.values()]
        summary = {
            "metric": headline,
            "score": mean[headline],
            "jackknife": [np.mean(of_seeds) for of_seeds in zip(*jackknives, strict=False)],
            "standard_deviation": np.std(headlines, ddof=1) if len(headlines) > 1 else None,
            "metrics": scores | {"mean": mean, "copy the source": _mean(copies)},
            "counts": counts,
        }
        if means := {name: _mean(by_category[name]) for name in sorted(by_category)}:
            summary["median_over_categories"] = {
                metric: np.median([row[metric] for row in means.values()]) for metric in mean
            }
            summary["categories"] = means
        test = self.data.splits(0).test
        tested = test[0].place.rpartition(", ")[0] if test else "the pairs not drawn"
        about = {"task": self.name, "test": tested, **self.data.counts, "read": self.data.read}
        return summary | about | dataclasses.asdict(self.recipe)

    def _counts(self, seed: int, splits: TaskSplits, final: Sequence[Any]) -> dict[str, int]:
        drawn, unseen = self._drawn(seed).test, _unseen(splits.test, splits)
        targets = [example.target for example in self._examples(splits.test)]
        seen = len(drawn) - len(unseen)
        if len(unseen) < len(splits.test):
            log.warning("Seed %d: %d test sources are also in training.", seed, seen)
        elif seen:
            log.info(
                "Seed %d: %d test sources are also in training, and are not scored.", seed, seen
            )
        if long := sum(len(target) > self.recipe.max_tokens for target in targets):
            log.warning("Seed %d: %d test targets are longer than --max_tokens.", seed, long)
        return {
            "training_rows": len(splits.train),
            "test_rows": len(targets),
            "test_sources_in_training": seen,
            "targets_with_unknowns": sum(self.model.tokenizer.unknown_id in ids for ids in targets),
            "targets_over_max_tokens": long,
            "last_epoch": final[0]["epoch"],
            "outputs_cut": sum(record["cut"] for record in final),
        }


def _unseen(pairs: Sequence[SourceTarget], splits: TaskSplits) -> list[SourceTarget]:
    trained_on = {pair.source for pair in splits.train}
    return [pair for pair in pairs if pair.source not in trained_on]


def _file(folder: Path, epoch: int, part: str) -> Path:
    return folder / "epochs" / f"{part}_{epoch}.jsonl"


def _mean(scores: Sequence[Scores]) -> Scores:
    return {name: float(np.mean([run[name] for run in scores])) for name in scores[0]}
