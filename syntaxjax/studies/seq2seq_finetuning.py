"""Fine-tuning a T5, with STEP's tunable prefix or without, over several seeds."""

import dataclasses
import hashlib
import logging
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from syntaxjax.corpus.source_target import Pair
from syntaxjax.errors import UserError, require_positive
from syntaxjax.layers.transformer import Params
from syntaxjax.probes.generation import MAX_TOKENS, decode_examples, require_fits
from syntaxjax.probes.results import Result, result
from syntaxjax.runs.export import export
from syntaxjax.runs.models import Model, ModelLike, load_model
from syntaxjax.seq2seq import downstream
from syntaxjax.seq2seq.downstream import Splits, TaskFiles
from syntaxjax.seq2seq.logical_forms import Malformed
from syntaxjax.seq2seq.metrics import Scorer, Scores, scored_text
from syntaxjax.seq2seq.packing import Example, pair_example
from syntaxjax.seq2seq.prefix import PREFIX_LENGTH, initial_prefix
from syntaxjax.seq2seq.rules import Rules
from syntaxjax.seq2seq.sources import FixedSource
from syntaxjax.seq2seq.task import EMBEDDINGS, Seq2SeqTask
from syntaxjax.storage import PathLike, read_records, write_json, write_records
from syntaxjax.studies import finetuning_folder
from syntaxjax.training.loop import Monitor, Plan, fit
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.optimizer import adafactor, rate_schedule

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


def finetune_seq2seq(
    model: ModelLike,
    data: PathLike,
    out: PathLike,
    *,
    task: str | None = None,
    test: PathLike | None = None,
    dev: PathLike | None = None,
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
    """
    name = downstream.task_name(task)
    require_positive(limit=limit, test_limit=test_limit, epochs=epochs, batch_size=batch_size)
    require_positive(scored_epochs=scored_epochs, max_tokens=max_tokens)
    require_positive(learning_rate=learning_rate, prefix_learning_rate=prefix_learning_rate)
    finetuning_folder.require_seeds(seeds)
    if (epochs or 0) % 1 or (prefix_length or 0) < 0:
        raise UserError("A T5's epochs and prefix_length must be whole numbers, and not negative.")
    model, paper = load_model(model), downstream.SETTINGS[name]
    facts, epochs = model.step_facts, int(epochs or paper.epochs)
    usual_length = model.t5.tuned_prefix or min(PREFIX_LENGTH, facts.get("max_rules", 0))
    frozen = (
        facts.get("frozen_embeddings", False) if freeze_embeddings is None else freeze_embeddings
    )
    recipe = _Recipe(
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
    found = task_files.read(name, facts.get("max_rules", PREFIX_LENGTH))

    # The rows that a seed draws are a function of these, whichever seeds are asked for.
    whole = found.splits(0)
    rows = repr([[pair[:3] for pair in part] for part in (whole.train, whole.test, whole.dev)])
    record = {"data": hashlib.sha256(rows.encode()).hexdigest(), **dataclasses.asdict(recipe)}
    with finetuning_folder.opened(out) as folder:
        trials = {}
        for seed in seeds:
            splits = downstream.draw(found.splits(seed), recipe.limit, test_limit, seed)
            run = folder / name / f"seed_{seed}"
            trials[f"seed {seed}"] = _Trial(model, name, splits, found.scorer, recipe, seed, run)
        finetuning_folder.claim(folder / name, model.params, record)
        summary = _summary({label: trial.run() for label, trial in trials.items()})
        tested = whole.test[0].place.rpartition(", ")[0] if whole.test else "the pairs not drawn"
        settings = {"task": name, "test": tested, **found.counts, **dataclasses.asdict(recipe)}
        summary = result(model, summary | settings)
        write_json(folder / "results.json", finetuning_folder.versioned(summary))
    return summary


def _mean(scores: Sequence[Scores]) -> Scores:
    return {name: float(np.mean([each[name] for each in scores])) for name in scores[0]}


def _summary(trials: dict[str, dict[str, Any]]) -> dict[str, Any]:
    scores = {label: trial["scores"] for label, trial in trials.items()}
    mean, copy = _mean([*scores.values()]), _mean([trial["copy"] for trial in trials.values()])
    headline = next(iter(mean))
    by_seed = [each[headline] for each in scores.values()]
    summary = {
        "metric": headline,
        "score": mean[headline],
        "standard_deviation": np.std(by_seed, ddof=1) if len(by_seed) > 1 else None,
        "metrics": scores | {"mean": mean, "copy the source": copy},
        "counts": {label: trial["counts"] for label, trial in trials.items()},
    }
    tables = [trial["categories"] for trial in trials.values()]
    if names := sorted({name for table in tables for name in table}):
        means = {name: _mean([table[name] for table in tables if name in table]) for name in names}
        summary["median_over_categories"] = {
            metric: np.median([each[metric] for each in means.values()]) for metric in mean
        }
        summary["categories"] = means
    return summary


@dataclasses.dataclass
class _Trial:
    """One seed. Making it checks its rows, so that no mistake waits for the end of training."""

    model: Model
    task: str
    splits: Splits
    scorer: Scorer
    recipe: _Recipe
    seed: int
    folder: Path

    def __post_init__(self) -> None:
        parts = {"train": self.splits.train, "test": self.splits.test, "dev": self.splits.dev}
        self._pairs: dict[str, Sequence[Pair]] = parts
        self._examples = {part: list(map(self._example, pairs)) for part, pairs in parts.items()}

    def _example(self, pair: Pair) -> Example:
        example = pair_example(self.model.tokenizer, pair, self.recipe.prefix_length)
        require_fits(self.model, example, pair.place)
        try:
            if self.task in ("slog", "cogs", "atis"):
                self.scorer([""], [scored_text(self.model.tokenizer, example.target)])
        except Malformed as error:
            raise UserError(f"{pair.place}: the target does not parse: {error}.") from None
        return example

    def run(self) -> dict[str, Any]:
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
        if not (self.folder / finetuning_folder.PREDICTIONS).is_file():
            log.info("%s, seed %d: %d training rows.", self.task, self.seed, len(self.splits.train))
            self._train()
        final = read_records(self.folder / finetuning_folder.PREDICTIONS)
        epochs = [*map(read_records, map(self._file, self._earlier_scored_epochs)), final]
        counts |= {"last_epoch": final[0]["epoch"], "outputs_cut": sum(r["cut"] for r in final)}

        def scores(category: str | None = None) -> Scores:
            rows = [[r for r in each if category in (None, r["category"])] for each in epochs]
            return _mean(list(map(self._score, rows)))

        sources = [scored_text(self.model.tokenizer, each.source) for each in tests]
        categories = {record["category"] for record in final}
        return {
            "scores": scores(),
            "copy": self.scorer(sources, [record["scored_target"] for record in final]),
            "counts": counts,
            "categories": {
                name or "(none)": scores(name) for name in categories if any(categories)
            },
        }

    @property
    def _earlier_scored_epochs(self) -> range:
        last = self.recipe.epochs
        return range(0) if self.splits.dev else range(last - self.recipe.scored_epochs + 1, last)

    def _file(self, epoch: int, part: str = "test") -> Path:
        return self.folder / "epochs" / f"{part}_{epoch}.jsonl"

    def _score(self, records: Sequence[dict[str, Any]]) -> Scores:
        return self.scorer(
            [r["prediction"] for r in records], [r["scored_target"] for r in records]
        )

    def _predict(self, tuned: Model, part: str) -> list[dict[str, Any]]:
        examples, tokenizer = self._examples[part], self.model.tokenizer
        outputs = decode_examples(tuned, examples, self.recipe.max_tokens)
        return [
            {"source": pair.source, "target": pair.target, "category": pair.category}
            | {"scored_target": scored_text(tokenizer, example.target)}
            | {"prediction": scored_text(tokenizer, output.ids), "cut": output.cut}
            | {"epoch": tuned.step_facts["finetuned"]["epoch"]}
            for pair, example, output in zip(self._pairs[part], examples, outputs, strict=True)
        ]

    def _train(self) -> None:
        model, recipe, mesh = self.model, self.recipe, Mesh(jax.local_devices())
        architecture = dataclasses.replace(
            model.t5,
            dropout=_DROPOUT,
            attention_dropout=_DROPOUT,
            tuned_prefix=recipe.prefix_length,
        )
        frozen = _ALL_OF_T5 if recipe.prefix_only else EMBEDDINGS * recipe.freeze_embeddings
        source = FixedSource(self._examples["train"], recipe.batch_size, self.seed)
        task = Seq2SeqTask(architecture, source, mesh.size, frozen=frozen)
        start = {name: weights for name, weights in model.params.items() if name != "prefix"}
        start |= initial_prefix(model.params, model.step_facts, recipe.prefix_length)
        faster = {"prefix": recipe.prefix_learning_rate / recipe.learning_rate}
        optimizer = adafactor(rate_schedule(recipe.learning_rate), faster)

        def look(step: int, params: Params) -> Iterator[Scores]:
            epoch = step // source.steps_per_epoch
            origin = {"from": Path(model.name).name, "task": self.task, "epoch": epoch}
            facts = {**model.step_facts, "finetuned": origin | {"rules": self.splits.rules}}
            params = mesh.whole(params)
            tuned = Model(model.name, architecture, params, model.tokenizer, model.trained_length)
            yield from self._after_epoch(dataclasses.replace(tuned, step_facts=facts), epoch)

        steps, every = recipe.epochs * source.steps_per_epoch, source.steps_per_epoch
        saves = range(0, steps, finetuning_folder.CHECKPOINT_EVERY)
        plan = Plan(steps, self.seed, 10, saves, task.layout.parts, pretrained=start)
        (self.folder / "epochs").mkdir(parents=True, exist_ok=True)
        fit(
            task,
            optimizer,
            plan,
            mesh,
            self.folder,
            [Monitor(range(every, steps + 1, every), look)],
        )
        predictions = self._predict(load_model(self.folder / "model"), "test")
        write_records(self.folder / finetuning_folder.PREDICTIONS, predictions)
        finetuning_folder.remove_checkpoints(self.folder)

    def _after_epoch(self, tuned: Model, epoch: int) -> Iterator[Scores]:
        """Saves the predictions that count, and the model if it is the last or the best so far."""
        keep = epoch == self.recipe.epochs
        if self.splits.dev or epoch in self._earlier_scored_epochs:
            part = "dev" if self.splits.dev else "test"
            records = self._predict(tuned, part)
            write_records(self._file(epoch, part), records)
            yield {f"{part}_{name}": value for name, value in self._score(records).items()}
        if self.splits.dev:
            so_far = (read_records(self._file(each, "dev")) for each in range(1, epoch + 1))
            headlines = [next(iter(self._score(records).values())) for records in so_far]
            keep = headlines[-1] >= max(headlines)
        if keep:
            shutil.rmtree(self.folder / "model", ignore_errors=True)
            export(tuned, self.folder / "model")
