"""Fine-tuning a T5, with STEP's tunable prefix or without: training, decoding and scoring."""

import dataclasses
import functools
import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import jax
import numpy as np

from syntaxjax.errors import UserError, require_positive
from syntaxjax.eval_data.source_target import SourceTarget, SourceTargetRows
from syntaxjax.finetuning import seq2seq_tasks
from syntaxjax.finetuning.seeds import (
    PREDICTIONS,
    loop_settings,
    require_seeds,
    run_seeds,
    tuning_inputs,
)
from syntaxjax.finetuning.seq2seq_tasks import TaskData, TaskFiles, TaskSplits
from syntaxjax.inference.generation import MAX_TOKENS, decode_examples, require_fits
from syntaxjax.models.architecture import Params
from syntaxjax.probes.results import Result, result
from syntaxjax.runs.export import export
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.step.logical_forms import Malformed
from syntaxjax.step.metrics import Scorer, Scores, scored_text
from syntaxjax.step.packing import BatchLayout, Example, pair_example
from syntaxjax.step.rules import PREFIX_LENGTH, Rules, initial_prefix
from syntaxjax.step.sources import FixedSource
from syntaxjax.step.task import EMBEDDINGS, Seq2SeqPipeline, Seq2SeqTask
from syntaxjax.storage.paths import PathLike
from syntaxjax.storage.records import read_records, write_records
from syntaxjax.storage.results import Inputs
from syntaxjax.training.loop import Callback, fit
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.optimizer import Optimizer, adafactor, rate_schedule
from syntaxjax.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SequenceRecipe:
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


_DROPOUT = 0.1
_ALL_OF_T5 = ("body", "decoder", "output")


class Generation(TypedDict):
    """A line of predictions.jsonl."""

    source: str
    target: str
    category: str
    scored_target: str  # the target, tokenised and decoded
    prediction: str
    cut: bool  # whether it reached `max_tokens`
    epoch: int


class SeedResult(NamedTuple):
    scores: Scores
    copy: Scores  # of copying the source
    counts: dict[str, int]
    categories: dict[str, Scores]


def mean_scores(scores: Sequence[Scores]) -> Scores:
    return {name: float(np.mean([run[name] for run in scores])) for name in scores[0]}


@dataclasses.dataclass
class SequenceRun:
    """One seed. Making it checks its rows, so that no mistake waits for the end of training."""

    model: Model
    task: str
    splits: TaskSplits
    scorer: Scorer
    recipe: SequenceRecipe
    seed: int

    def __post_init__(self) -> None:
        parts = {"train": self.splits.train, "test": self.splits.test, "dev": self.splits.dev}
        self._pairs: dict[str, Sequence[SourceTarget]] = parts
        self._examples = {part: list(map(self._example, pairs)) for part, pairs in parts.items()}

    def _example(self, pair: SourceTarget) -> Example:
        example = pair_example(self.model.tokenizer, pair, self.recipe.prefix_length)
        require_fits(self.model, example, pair.place)
        try:
            if self.task in ("slog", "cogs", "atis"):
                self.scorer([""], [scored_text(self.model.tokenizer, example.target)])
        except Malformed as error:
            raise UserError(f"{pair.place}: the target does not parse: {error}.") from None
        return example

    def results(self, folder: Path) -> SeedResult:
        trained_on, tests = {pair.source for pair in self.splits.train}, self._examples["test"]
        counts = {
            "training_rows": len(self.splits.train),
            "test_rows": len(tests),
            "test_sources_in_training": sum(p.source in trained_on for p in self.splits.test),
            "targets_with_unknowns": sum(
                self.model.tokenizer.unknown_id in e.target for e in tests
            ),
            "targets_over_max_tokens": sum(len(e.target) > self.recipe.max_tokens for e in tests),
        }
        if seen := counts["test_sources_in_training"]:
            log.warning("Seed %d: %d test sources are also in training.", self.seed, seen)
        if long := counts["targets_over_max_tokens"]:
            log.warning("Seed %d: %d test targets are longer than --max_tokens.", self.seed, long)
        final = read_records(folder / PREDICTIONS)
        epochs = [*(read_records(_file(folder, n)) for n in self._earlier_scored_epochs), final]
        counts |= {"last_epoch": final[0]["epoch"], "outputs_cut": sum(r["cut"] for r in final)}

        def scores(category: str | None = None) -> Scores:
            rows = [[r for r in epoch if category in (None, r["category"])] for epoch in epochs]
            return mean_scores(list(map(self._score, rows)))

        sources = [scored_text(self.model.tokenizer, test.source) for test in tests]
        categories = {record["category"] for record in final}
        return SeedResult(
            scores=scores(),
            copy=self.scorer(sources, [record["scored_target"] for record in final]),
            counts=counts,
            categories={name or "(none)": scores(name) for name in categories if any(categories)},
        )

    @property
    def _earlier_scored_epochs(self) -> range:
        last = self.recipe.epochs
        return range(0) if self.splits.dev else range(last - self.recipe.scored_epochs + 1, last)

    def _score(self, records: Sequence[Any]) -> Scores:
        return self.scorer(
            [r["prediction"] for r in records], [r["scored_target"] for r in records]
        )

    def _predict(self, tuned: Model, part: str) -> list[Generation]:
        examples, tokenizer = self._examples[part], self.model.tokenizer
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
            for pair, example, output in zip(self._pairs[part], examples, outputs, strict=True)
        ]

    def train(self, folder: Path) -> list[Generation]:
        model, recipe, mesh = self.model, self.recipe, Mesh(jax.local_devices())
        architecture = dataclasses.replace(
            model.t5,
            dropout=_DROPOUT,
            attention_dropout=_DROPOUT,
            tuned_prefix=recipe.prefix_length,
        )
        frozen: tuple[str, ...] = EMBEDDINGS if recipe.freeze_embeddings else ()
        frozen = _ALL_OF_T5 if recipe.prefix_only else frozen
        source = FixedSource(self._examples["train"], recipe.batch_size, self.seed)
        layout = BatchLayout.fitted(
            source.sample(), recipe.batch_size, mesh.size, longest=source.longest
        )
        pipeline = Seq2SeqPipeline(source, layout, architecture.padding_id)
        task = Seq2SeqTask(pipeline, architecture, frozen)
        start = {name: weights for name, weights in model.params.items() if name != "prefix"}
        start |= initial_prefix(model.params, model.step_facts, recipe.prefix_length)
        faster = {"prefix": recipe.prefix_learning_rate / recipe.learning_rate}
        optimizer = Optimizer(adafactor(faster), rate_schedule(recipe.learning_rate))

        def evaluate(step: int, params: Params) -> Iterator[Scores]:
            epoch = step // source.steps_per_epoch
            origin = {"from": Path(model.name).name, "task": self.task, "epoch": epoch}
            facts = {**model.step_facts, "finetuned": origin | {"rules": self.splits.rules}}
            tuned = dataclasses.replace(
                model, architecture=architecture, params=mesh.gather(params), step_facts=facts
            )
            yield from self._after_epoch(dataclasses.replace(tuned, run=None), epoch, folder)

        steps, every = recipe.epochs * source.steps_per_epoch, source.steps_per_epoch
        settings = loop_settings(steps, [Callback(range(every, steps + 1, every), evaluate)])
        (folder / "epochs").mkdir(parents=True, exist_ok=True)
        trainer = Trainer(task=task, optimizer=optimizer, seed=self.seed, mesh=mesh)
        fit(trainer, settings, folder, pretrained=start)
        return self._predict(load_model(folder / "model"), "test")

    def _after_epoch(self, tuned: Model, epoch: int, folder: Path) -> Iterator[Scores]:
        """Saves the predictions that count, and the model if it is the last or the best so far."""
        keep = epoch == self.recipe.epochs
        if self.splits.dev or epoch in self._earlier_scored_epochs:
            part = "dev" if self.splits.dev else "test"
            records = self._predict(tuned, part)
            write_records(_file(folder, epoch, part), records)
            yield {f"{part}_{name}": value for name, value in self._score(records).items()}
        if self.splits.dev:
            so_far = (read_records(_file(folder, n, "dev")) for n in range(1, epoch + 1))
            headlines = [next(iter(self._score(records).values())) for records in so_far]
            keep = headlines[-1] >= max(headlines)
        if keep:
            shutil.rmtree(folder / "model", ignore_errors=True)
            export(tuned, folder / "model")


def _file(folder: Path, epoch: int, part: str = "test") -> Path:
    return folder / "epochs" / f"{part}_{epoch}.jsonl"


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
    max_tokens: int = MAX_TOKENS,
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
        max_tokens: The longest output.
        encoding: The encoding of the input files.
    """
    name = seq2seq_tasks.task_name(task)
    require_positive(limit=limit, test_limit=test_limit, epochs=epochs, batch_size=batch_size)
    require_positive(scored_epochs=scored_epochs, max_tokens=max_tokens)
    require_positive(learning_rate=learning_rate, prefix_learning_rate=prefix_learning_rate)
    require_seeds(seeds)
    if (epochs or 0) % 1 or (prefix_length or 0) < 0:
        raise UserError("A T5's epochs and prefix_length must be whole numbers, and not negative.")
    model, paper = load_model(model), seq2seq_tasks.SETTINGS[name]
    facts, epochs = model.step_facts, int(epochs or paper.epochs)
    usual_length = model.t5.tuned_prefix or min(PREFIX_LENGTH, facts.get("max_rules", 0))
    frozen = (
        facts.get("frozen_embeddings", False) if freeze_embeddings is None else freeze_embeddings
    )
    recipe = SequenceRecipe(
        limit=limit or paper.shots,
        test_limit=test_limit,
        epochs=epochs,
        scored_epochs=min(epochs, scored_epochs or paper.scored_epochs),
        batch_size=batch_size or paper.batch_size,
        learning_rate=learning_rate,
        prefix_learning_rate=prefix_learning_rate,
        max_tokens=max_tokens,
        prefix_length=usual_length if prefix_length is None else prefix_length,
        prefix_only=prefix_only,
        freeze_embeddings=frozen,
    )
    if prefix_only and not recipe.prefix_length:
        raise UserError(f"{model.name} has no prefix to tune. Give it one with --prefix_length.")
    task_files = TaskFiles(data, test, dev, columns, arities, rules, encoding)
    task_data = task_files.read(name, facts.get("max_rules", PREFIX_LENGTH))
    tuning = _Sequences(model, name, task_data, recipe)
    return run_seeds(out, [tuning], seeds, lambda results: result(model, results[name]))


class _Sequences:
    def __init__(self, model: Model, name: str, task: TaskData, recipe: SequenceRecipe) -> None:
        self.name, self._model, self._task, self._recipe = name, model, task, recipe
        self._run = functools.cache(self._new_run)

    def _new_run(self, seed: int) -> SequenceRun:
        recipe = self._recipe
        splits = seq2seq_tasks.draw(self._task.splits(seed), recipe.limit, recipe.test_limit, seed)
        return SequenceRun(self._model, self.name, splits, self._task.scorer, recipe, seed)

    def inputs(self) -> Inputs:
        # The rows that a seed draws are a function of these, whichever seeds are asked for.
        whole = self._task.splits(0)
        rows = [[pair[:3] for pair in part] for part in (whole.train, whole.test, whole.dev)]
        sizes, recipe = list(map(len, rows)), dataclasses.asdict(self._recipe)
        return tuning_inputs(self._model, self._model.params, [rows], sizes, recipe)

    def check(self, seed: int) -> None:
        self._run(seed)

    def train(self, seed: int, folder: Path) -> list[Generation]:
        return self._run(seed).train(folder)

    def summary(self, folders: Mapping[int, Path]) -> Result:
        by_seed = {f"seed {n}": self._run(n).results(folder) for n, folder in folders.items()}
        test = self._task.splits(0).test
        tested = test[0].place.rpartition(", ")[0] if test else "the pairs not drawn"
        about = {"task": self.name, "test": tested, **self._task.counts, "read": self._task.read}
        return _summary(by_seed) | about | dataclasses.asdict(self._recipe)


def _summary(by_seed: dict[str, SeedResult]) -> Result:
    scores = {label: seed.scores for label, seed in by_seed.items()}
    mean = mean_scores(list(scores.values()))
    copy = mean_scores([seed.copy for seed in by_seed.values()])
    headline = next(iter(mean))
    headlines = [seed.scores[headline] for seed in by_seed.values()]
    summary = {
        "metric": headline,
        "score": mean[headline],
        "standard_deviation": np.std(headlines, ddof=1) if len(headlines) > 1 else None,
        "metrics": scores | {"mean": mean, "copy the source": copy},
        "counts": {label: seed.counts for label, seed in by_seed.items()},
    }
    tables = [seed.categories for seed in by_seed.values()]
    if names := sorted({name for table in tables for name in table}):
        means = {
            name: mean_scores([table[name] for table in tables if name in table]) for name in names
        }
        summary["median_over_categories"] = {
            metric: np.median([category[metric] for category in means.values()]) for metric in mean
        }
        summary["categories"] = means
    return summary
