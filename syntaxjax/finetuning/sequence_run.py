"""One seed of fine-tuning a T5: training, decoding after its epochs, and scoring."""

import dataclasses
import logging
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import jax
import numpy as np

from syntaxjax.errors import UserError
from syntaxjax.eval_data.source_target import SourceTarget
from syntaxjax.finetuning.seeds import PREDICTIONS, loop_settings
from syntaxjax.finetuning.sequence_tasks import Splits
from syntaxjax.inference.generation import decode_examples, require_fits
from syntaxjax.models.architecture import Params
from syntaxjax.runs.export import export
from syntaxjax.runs.loading import Model, load_model
from syntaxjax.step.examples.packing import BatchLayout, Example, pair_example
from syntaxjax.step.examples.sources import FixedSource
from syntaxjax.step.prefix import initial_prefix
from syntaxjax.step.scores.logical_forms import Malformed
from syntaxjax.step.scores.metrics import Scorer, Scores, scored_text
from syntaxjax.step.task import EMBEDDINGS, Seq2SeqPipeline, Seq2SeqTask
from syntaxjax.storage.records import read_records, write_records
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
    splits: Splits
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
