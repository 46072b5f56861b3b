"""GLUE's nine tasks, from its own folders, from Hugging Face's or from TFDS."""

import re
from pathlib import Path
from typing import NamedTuple

from syntaxjax.corpus.readers import tfds
from syntaxjax.errors import UserError, require_choice
from syntaxjax.eval_data import task_folders
from syntaxjax.eval_data.labelled import (
    LabelledData,
    TextColumns,
    as_examples,
    labelled_data,
    read_labelled_rows,
)
from syntaxjax.eval_data.tables import TABLE_EXTENSIONS, RowSource, is_path
from syntaxjax.storage.paths import PathLike, local_path


class GlueTask(NamedTuple):
    """What a task's columns may be called, its classes (none for regression) and its metrics."""

    texts: TextColumns
    classes: tuple[str, ...]
    metrics: tuple[str, ...] = ("accuracy",)
    labels: tuple[str, ...] = ("label",)
    dev_splits: tuple[str, ...] = ("dev",)


_ONE_TEXT = (("sentence",),)
_TWO_TEXTS = (("sentence1", "premise"), ("sentence2", "hypothesis"))
GLUE = {
    "cola": GlueTask(_ONE_TEXT, ("unacceptable", "acceptable"), metrics=("matthews",)),
    "sst2": GlueTask(_ONE_TEXT, ("negative", "positive")),
    "mrpc": GlueTask(
        texts=(("#1_string", "sentence1"), ("#2_string", "sentence2")),
        classes=("not_equivalent", "equivalent"),
        metrics=("f1", "accuracy"),
        labels=("quality", "label"),
    ),
    "stsb": GlueTask(_TWO_TEXTS, (), metrics=("pearson", "spearman"), labels=("score", "label")),
    "qqp": GlueTask(
        texts=(("question1",), ("question2",)),
        classes=("not_duplicate", "duplicate"),
        metrics=("f1", "accuracy"),
        labels=("is_duplicate", "label"),
    ),
    "mnli": GlueTask(
        texts=_TWO_TEXTS,
        classes=("entailment", "neutral", "contradiction"),
        labels=("gold_label", "label"),
        dev_splits=("dev_matched", "dev_mismatched"),
    ),
    "qnli": GlueTask((("question",), ("sentence",)), ("entailment", "not_entailment")),
    "rte": GlueTask(_TWO_TEXTS, ("entailment", "not_entailment")),
    "wnli": GlueTask(_TWO_TEXTS, ("not_entailment", "entailment")),
}


def glue_name(spelling: str) -> str:
    """`sst2` for `SST-2`."""
    return re.sub(r"[^a-z0-9]", "", spelling.lower())


def read_glue(task: str, data: PathLike, encoding: str = "utf-8") -> LabelledData:
    """`data` is GLUE's folder, the task's own folder in it, or `tfds:glue`."""
    require_choice("task", task, GLUE)
    if not is_path(data):
        raise UserError("--task reads GLUE's folder. For rows in memory, drop it and give --dev.")
    texts, classes, metrics, labels, dev_splits = GLUE[task]
    names = ("train", *dev_splits)
    sources = [RowSource(_split_path(task, data, split), encoding) for split in names]
    splits = {}
    for split, source in zip(names, sources, strict=True):
        if task == "cola" and source.is_plain_text:
            first_line = next((line for line in source.lines() if line.strip()), "")
            if re.match(r"[^\t]*\t[01]\t", first_line):
                source.assumed_header = ("source", "label", "mark", "sentence")
        rows = read_labelled_rows(source, [texts], labels)
        splits[split] = as_examples(rows, classes, allow_indices=True)
    return labelled_data(sources, splits, classes, metrics)


def _split_path(task: str, data: PathLike, split: str) -> PathLike:
    hub_split = split.replace("dev", "validation")
    if tfds.is_tfds(data):
        return f"{str(data).partition('/')[0]}/{task}@{hub_split}"
    folder = _task_folder(task, local_path(data))
    if paths := task_folders.split_files(folder, TABLE_EXTENSIONS, split, hub_split):
        return paths[0]
    raise UserError(f"{folder} has no {split}.tsv.")


def _task_folder(task: str, folder: Path) -> Path:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. For a file of your own, drop --task.")
    inside = [path for path in sorted(folder.iterdir()) if glue_name(path.name) == task]
    if not inside and glue_name(folder.name) in GLUE.keys() - {task}:
        raise UserError(f"{folder} is named after another task than {task}.")
    if not inside and not any(folder.glob("[Tt][Rr][Aa][Ii][Nn][.-]*")):
        raise UserError(f"{folder} has no folder for {task}, and no train.tsv.")
    return inside[0] if inside else folder
