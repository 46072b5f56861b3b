"""Fine-tuning a T5, with STEP's tunable prefix or without, over several seeds."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from syntaxjax.errors import UserError, require_positive
from syntaxjax.eval_data.source_target import SourceTargetRows
from syntaxjax.finetuning import sequence_tasks
from syntaxjax.finetuning.seeds import require_seeds, run_seeds, tuning_inputs
from syntaxjax.finetuning.sequence_run import (
    Generation,
    SeedResult,
    SequenceRecipe,
    SequenceRun,
    mean_scores,
)
from syntaxjax.finetuning.sequence_tasks import TaskData, TaskFiles
from syntaxjax.inference.generation import MAX_TOKENS
from syntaxjax.probes.results import Result, result
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.step.prefix import PREFIX_LENGTH
from syntaxjax.step.rules import Rules
from syntaxjax.storage.paths import PathLike
from syntaxjax.storage.results import Inputs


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
    name = sequence_tasks.task_name(task)
    require_positive(limit=limit, test_limit=test_limit, epochs=epochs, batch_size=batch_size)
    require_positive(scored_epochs=scored_epochs, max_tokens=max_tokens)
    require_positive(learning_rate=learning_rate, prefix_learning_rate=prefix_learning_rate)
    require_seeds(seeds)
    if (epochs or 0) % 1 or (prefix_length or 0) < 0:
        raise UserError("A T5's epochs and prefix_length must be whole numbers, and not negative.")
    model, paper = load_model(model), sequence_tasks.SETTINGS[name]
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
        splits = sequence_tasks.draw(self._task.splits(seed), recipe.limit, recipe.test_limit, seed)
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
