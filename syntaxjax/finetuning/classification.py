"""Fine-tuning on GLUE or on a user's own labelled sentences, over several seeds."""

import dataclasses
import functools
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import jax
import numpy as np
from scipy import stats

from syntaxjax.config.keys import OptimizerKeys
from syntaxjax.config.shipped import SHIPPED, shipped_class
from syntaxjax.corpus.readers import tfds
from syntaxjax.errors import UserError, require_positive
from syntaxjax.eval_data.glue import GLUE, glue_name, read_glue
from syntaxjax.eval_data.labelled import LabelledData, LabelledRows, read_own
from syntaxjax.eval_data.tables import is_given, is_path
from syntaxjax.finetuning.classifier import (
    ClassificationPipeline,
    ClassificationTask,
    bind_classifier,
    encode_example,
)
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
from syntaxjax.inference.batches import map_rows
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.transformer import Rows
from syntaxjax.probes.results import Result, jackknife, pearson, result
from syntaxjax.runs.export import export_classifier
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.storage.paths import PathLike
from syntaxjax.storage.records import digest_of, read_records
from syntaxjax.training.loop import fit
from syntaxjax.training.optimizer import optimizer_of

log = logging.getLogger(__name__)

_DROPOUT, _WARMUP_FRACTION, _WEIGHT_DECAY = 0.1, 0.1, 0.01
_SHORTEST_LENGTH = 8


@dataclasses.dataclass(frozen=True)
class _Recipe:
    epochs: float
    batch_size: int
    learning_rate: float
    max_length: int
    limit: int | None


class Prediction(TypedDict):
    """A line of predictions.jsonl."""

    split: str
    texts: Sequence[str]
    label: str | float
    prediction: str | float
    outputs: np.ndarray


def finetune(
    model: ModelLike,
    data: LabelledRows,
    out: PathLike,
    *,
    task: str | None = None,
    dev: LabelledRows | None = None,
    columns: Sequence[str] = (),
    regression: bool = False,
    seeds: Sequence[int] = (0,),
    limit: int | None = None,
    epochs: float = 3,
    batch_size: int = 32,
    learning_rate: float = 2e-5,
    max_length: int = 128,
    encoding: str = "utf-8",
) -> Result:
    """Trains all weights with a new head, and scores the last step on dev. Calling again resumes.

    A task's score is the mean of its metrics, and `score` is the mean over tasks, without WNLI.

    Args:
        model: A run, `RUN/checkpoints/STEP`, or a Hugging Face name or folder.
        data: GLUE's folder or `tfds:glue`; or your own rows, in a file, a list or a DataFrame.
        out: A new folder, or this fine-tuning's own.
        task: Of GLUE's cola, sst2, mrpc, stsb, qqp, mnli, qnli, rte and wnli: one, several with
            commas, or `all`.
        dev: Your own held-out rows.
        columns: Your one or two text columns, and then the label's.
        regression: Whether your labels are scores, and not classes.
        seeds: One run is made for each. Finished runs of other seeds stay in the folder.
        limit: Train on a fixed random sample of N rows.
        epochs: Passes over the training rows.
        batch_size: Rows in one update.
        learning_rate: The peak learning rate.
        max_length: In tokens. Longer rows are cut, and counted.
        encoding: The encoding of the input files.
    """
    recipe = _Recipe(epochs, batch_size, learning_rate, max_length, limit)
    require_positive(**dataclasses.asdict(recipe))
    require_seeds(seeds)
    if max_length < _SHORTEST_LENGTH:
        raise UserError(f"max_length must be at least {_SHORTEST_LENGTH}.")
    tasks = _read_tasks(data, task, dev, columns, regression, encoding)
    model = load_model(model)
    model.require_unedited("fine-tuning would train and save the weights without it")
    if model.objective.writes_text:
        raise UserError(f"{model.name} is a T5, which writes text. Use finetune_seq2seq.")

    def overall(results: dict[str, Result]) -> Result:
        counted = [values for name, values in results.items() if name != "wnli" or len(tasks) == 1]
        means = {key: np.mean([task[key] for task in counted]) for key in ("score", "baseline")}
        hashes = {"data_hash": digest_of([task["data_hash"] for task in counted])}
        noise = {"jackknife": counted[0]["jackknife"] if len(counted) == 1 else []}
        return result(model, means | noise | dataclasses.asdict(recipe) | hashes | results)

    tunings = [
        _Classification(model, name, rows, recipe, bool(task)) for name, rows in tasks.items()
    ]
    if not task and not tunings[0].has_unseen_rows:
        refuse_scoring_on_training_rows(out, tunings[0].name, "--dev")
    return run_seeds(out, tunings, seeds, overall)


def _read_tasks(
    data: Any,
    task: str | None,
    dev: Any,
    columns: Sequence[str],
    regression: bool,
    encoding: str,
) -> dict[str, LabelledData]:
    if not task:
        if not is_given(dev):
            raise UserError("Name a GLUE task with --task, or your own held-out rows with --dev.")
        return {"task": read_own(data, dev, columns, regression, encoding)}
    if not is_path(data):
        raise UserError("A GLUE task is read from its folder. For your own rows, drop --task.")
    if is_given(dev) or columns or regression:
        raise UserError("--dev, --columns and --regression are for your own data. Drop --task.")
    names = [glue_name(name) for name in task.split(",")]
    if names == ["all"]:
        present = {glue_name(path.name) for path in Path(data).expanduser().glob("*")}
        wanted = [name for name in GLUE if name != "wnli"]
        names = [name for name in wanted if tfds.is_tfds(str(data)) or name in present]
        if not names:
            raise UserError(f"{data} has none of GLUE's task folders, such as CoLA.")
        if absent := [name for name in wanted if name not in names]:
            log.warning("%s lacks %s, so the mean is not GLUE's.", data, ", ".join(absent))
    return {name: read_glue(name, data, encoding) for name in names}


class _Classification:
    def __init__(
        self, model: Model, name: str, data: LabelledData, recipe: _Recipe, is_published: bool
    ) -> None:
        """A published task is scored on all its dev rows; any other on those not trained on."""
        self.name, self._model, self._data, self._recipe = name, model, data, recipe
        sample = np.random.default_rng(0).permutation(len(data.train))[: recipe.limit]
        parts = {"train": [data.train[index] for index in np.sort(sample)], **data.dev}
        length = min(recipe.max_length, model.architecture.max_positions)
        self._encoded = {
            part: [encode_example(model, row.texts, length) for row in rows]
            for part, rows in parts.items()
        }
        self._labels = {part: np.array([row.label for row in rows]) for part, rows in parts.items()}
        self._truncated = {
            part: sum(row.truncated for row in rows) for part, rows in self._encoded.items()
        }
        if cut := sum(self._truncated.values()):
            log.info("%s: %d rows are cut to %d tokens.", name, cut, length)
        trained_on = {row.texts for row in parts["train"]}
        unseen = {
            split: np.flatnonzero([row.texts not in trained_on for row in rows])
            for split, rows in data.dev.items()
        }
        self._seen = sum(len(data.dev[split]) - len(rows) for split, rows in unseen.items())
        self.has_unseen_rows = all(map(len, unseen.values()))
        self._scored = {split: np.arange(len(rows)) for split, rows in data.dev.items()}
        if self._seen and self.has_unseen_rows and not is_published:
            self._scored = unseen
            log.info("%d dev rows are also training rows, and are not scored.", self._seen)
        elif self._seen:
            log.warning("%s: %d dev rows are also training rows.", name, self._seen)

    def inputs(self) -> dict[str, object]:
        model, parts = self._model, (self._data.train, *self._data.dev.values())
        rows = [self._data.classes, *(tuple(row) for part in parts for row in part)]
        sizes, recipe = list(map(len, parts)), dataclasses.asdict(self._recipe)
        return tuning_inputs(model, model.params["body"], rows, sizes, recipe)

    def train(self, seed: int, folder: Path, dtype: str) -> list[Prediction]:
        model, recipe, classes = self._model, self._recipe, self._data.classes
        architecture = model.architecture.replace(dropout=_DROPOUT, attention_dropout=_DROPOUT)
        mesh, examples = local_mesh(), self._encoded["train"]
        steps = math.ceil(recipe.epochs * len(examples) / recipe.batch_size)
        pipeline = ClassificationPipeline(
            examples=examples,
            labels=self._labels["train"],
            batch_size=recipe.batch_size,
            steps=steps,
            seed=seed,
            devices=mesh.size,
        )
        task = ClassificationTask(pipeline, architecture, model.objective.causal, len(classes))
        keys = OptimizerKeys(
            learning_rate=recipe.learning_rate,
            warmup_fraction=_WARMUP_FRACTION,
            weight_decay=_WEIGHT_DECAY,
        )
        trainer = tuning_trainer(task, optimizer_of(keys, steps), seed, mesh, dtype)
        body = {"body": model.params["body"]}
        params = mesh.gather(fit(trainer, loop_settings(steps), folder, pretrained=body))
        # A family's classifier reads its rows as its own objective does.
        objective, usual = model.objective, model.family.objective
        is_shipped = usual in SHIPPED["objective"]
        reads_alike = is_shipped and shipped_class("objective", usual).causal == objective.causal
        is_usual = reads_alike or objective.name == model.family.objective
        stock = model.family.to_stock(architecture, "classifier") if is_usual else None
        if stock is None:
            log.warning("No transformers class holds this classifier, so it is not kept.")
        elif not (folder / "model").is_dir():
            longest = max(model.trained_length, *(len(row.tokens) for row in examples))
            base = dataclasses.replace(model, trained_length=longest)
            export_classifier(base, stock, params, classes, folder / "model")
        return self._predict(dataclasses.replace(model, params=params))

    def _predict(self, tuned: Model) -> list[Prediction]:
        classes, records = self._data.classes, []

        def named(label: float) -> str | float:
            return classes[int(label)] if classes else label

        for split, examples in self._data.dev.items():
            rows = (
                (index, {"tokens": row.tokens, "token_types": row.token_types, "at": row.at})
                for index, row in enumerate(self._encoded[split])
            )
            outputs = dict(map_rows(_outputs, tuned, rows))
            for index, example in enumerate(examples):
                guess = named(outputs[index].argmax() if classes else outputs[index][0])
                record = Prediction(
                    split=split,
                    texts=example.texts,
                    label=named(example.label),
                    prediction=guess,
                    outputs=outputs[index],
                )
                records.append(record)
        return records

    def summary(self, folders: Mapping[int, Path]) -> Result:
        data, labels, runs = self._data, self._labels["train"], {}
        of_seeds = {seed: self._read_predictions(folder) for seed, folder in folders.items()}
        for seed, predictions in of_seeds.items():
            collapsed = any(len(np.unique(predicted)) == 1 for predicted in predictions.values())
            if collapsed:
                log.warning(
                    "%s, seed %d collapsed: it gives every dev row the same label.", self.name, seed
                )
            runs[f"seed {seed}"] = self._scores(predictions) | {"collapsed": collapsed}
        values, frequencies = np.unique(labels, return_counts=True)
        guess = values[frequencies.argmax()] if data.classes else labels.mean()
        baseline = self._scores(
            {part: np.full(len(rows), guess) for part, rows in data.dev.items()}
        )
        by_seed = [run["score"] for run in runs.values()]
        mean = {key: np.mean([run[key] for run in runs.values()]) for key in baseline}

        def score_of(kept: np.ndarray) -> float:
            return float(np.mean([self._scores(p, kept)["score"] for p in of_seeds.values()]))

        sizes = list(map(len, self._scored.values()))
        return {
            "score": mean["score"],
            "jackknife": jackknife(score_of, max(sizes)) if min(sizes) > 2 else [],
            "standard_deviation": np.std(by_seed, ddof=1) if len(by_seed) > 1 else None,
            "baseline": baseline["score"],
            "dev_rows_in_training": self._seen,
            "training_classes": {name: np.sum(labels == n) for n, name in enumerate(data.classes)},
            "rows": {part: len(rows) for part, rows in self._encoded.items()},
            "rows_truncated": self._truncated,
            "metrics": runs | {"mean": mean, "majority" if data.classes else "constant": baseline},
            "read": data.read,
        }

    def _scores(
        self, predictions: Mapping[str, np.ndarray], kept: np.ndarray | None = None
    ) -> dict[str, float]:
        """`kept` numbers some of each split's scored rows; by default all of them count."""
        metrics: dict[str, float] = {}
        for split, predicted in predictions.items():
            rows = self._scored[split]
            rows = rows if kept is None else rows[kept[kept < len(rows)]]
            scores = task_metrics(self._data.metrics, self._labels[split][rows], predicted[rows])
            metrics |= {name + split.removeprefix("dev"): value for name, value in scores.items()}
        return {"score": float(np.mean(list(metrics.values()))), **metrics}

    def _read_predictions(self, folder: Path) -> dict[str, np.ndarray]:
        records, classes = read_records(folder / PREDICTIONS), self._data.classes
        if len(records) != sum(map(len, self._data.dev.values())):
            raise UserError(f"{folder} has predictions for other dev rows. Name a new --out.")
        value = classes.index if classes else float
        return {
            split: np.array([value(r["prediction"]) for r in records if r["split"] == split])
            for split in self._data.dev
        }


@functools.partial(jax.jit, static_argnums=0)
def _outputs(architecture: Architecture, params: Params, rows: Rows) -> jax.Array:
    return bind_classifier(architecture, params)(rows, rows["at"][:, None], None)[:, 0]


def task_metrics(
    names: Sequence[str], labels: np.ndarray, predicted: np.ndarray
) -> dict[str, float]:
    """As in GLUE, F1 is that of class 1, and constant predictions have a correlation of 0."""

    def f1(of_class: int) -> float:
        true, guessed = labels == of_class, predicted == of_class
        return 2 * np.sum(true & guessed) / max(1, true.sum() + guessed.sum())

    def correlation(x: np.ndarray, y: np.ndarray) -> float:
        return float(np.nan_to_num(pearson(x, y)))

    metrics = {
        "accuracy": lambda: np.mean(labels == predicted),
        "f1": lambda: f1(1),
        "macro_f1": lambda: np.mean([f1(label) for label in np.union1d(labels, predicted)]),
        "matthews": lambda: correlation(labels, predicted),  # Pearson's, for two classes
        "pearson": lambda: correlation(labels, predicted),
        "spearman": lambda: correlation(stats.rankdata(labels), stats.rankdata(predicted)),
    }
    return {name: float(metrics[name]()) for name in names}
