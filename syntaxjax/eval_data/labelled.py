"""Reading labelled sentences and sentence pairs: GLUE, SuperGLUE and a user's own rows."""

import dataclasses
import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from syntaxjax.corpus.readers import tfds
from syntaxjax.errors import UserError, abridged, require_choice
from syntaxjax.eval_data import labelled_rows, summaries, tables, task_folders
from syntaxjax.eval_data.labelled_rows import Aliases, LabelledRow, Texts
from syntaxjax.eval_data.rows import NamedRows, RowSource, is_path
from syntaxjax.storage.paths import PathLike, local_path

log = logging.getLogger(__name__)

Label: TypeAlias = str | float | bool
#: A file or a TFDS name; or a DataFrame, dictionaries, (text, label) or (text1, text2, label).
LabelledRows: TypeAlias = (
    PathLike | NamedRows | Iterable[tuple[str, Label]] | Iterable[tuple[str, str, Label]]
)

_MOST_CLASSES = 1000


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a task's columns may be called, its classes (none for regression) and its metrics."""

    texts: Texts
    classes: tuple[str, ...]
    metrics: tuple[str, ...] = ("accuracy",)
    label: Aliases = ("label",)
    dev_splits: tuple[str, ...] = ("dev",)


_ONE, _TWO = (("sentence",),), (("sentence1", "premise"), ("sentence2", "hypothesis"))
GLUE = {
    "cola": Layout(_ONE, ("unacceptable", "acceptable"), ("matthews",)),
    "sst2": Layout(_ONE, ("negative", "positive")),
    "mrpc": Layout(
        (("#1_string", "sentence1"), ("#2_string", "sentence2")),
        ("not_equivalent", "equivalent"),
        ("f1", "accuracy"),
        ("quality", "label"),
    ),
    "stsb": Layout(_TWO, (), ("pearson", "spearman"), ("score", "label")),
    "qqp": Layout(
        (("question1",), ("question2",)),
        ("not_duplicate", "duplicate"),
        ("f1", "accuracy"),
        ("is_duplicate", "label"),
    ),
    "mnli": Layout(
        _TWO,
        ("entailment", "neutral", "contradiction"),
        label=("gold_label", "label"),
        dev_splits=("dev_matched", "dev_mismatched"),
    ),
    "qnli": Layout((("question",), ("sentence",)), ("entailment", "not_entailment")),
    "rte": Layout(_TWO, ("entailment", "not_entailment")),
    "wnli": Layout(_TWO, ("not_entailment", "entailment")),
}
_COLA_HEADER = ("source", "label", "mark", "sentence")
_OWN_TEXTS: Sequence[Texts] = (
    (("sentence1", "sentence_1", "text1", "text_a", "premise", "question1", "question"),
     ("sentence2", "sentence_2", "text2", "text_b", "hypothesis", "question2", "sentence")),
    (("text", "sentence", "text1", "text_1"),
     ("text_pair", "sentence_pair", "text2", "text_2", "text_b", "sentence2")),
    (("passage", "paragraph"), ("question_and_answer",)),
    (("text",), ("spans",)),
    (("text", "sentence"),),
    (("question",), ("passage",)),
)  # fmt: skip
_OWN_LABEL = ("label", "class", "score", "target")
# A task that has one of these columns can seldom be solved without it.
_OTHER_INPUTS = ("word", "context", "answer", "aspect", "choice1", "choice2", "title")


class Example(NamedTuple):
    texts: tuple[str, ...]
    label: float  # a class's index, or the value to regress on


class LabelledData(NamedTuple):
    classes: tuple[str, ...]
    metrics: tuple[str, ...]
    train: list[Example]
    dev: dict[str, list[Example]]
    read: Mapping[str, Any] = {}  # the format, columns, counts and first item


def glue_name(spelling: str) -> str:
    """`sst2` for `SST-2`."""
    return re.sub(r"[^a-z0-9]", "", spelling.lower())


def read_glue(task: str, data: PathLike, encoding: str = "utf-8") -> LabelledData:
    """`data` is GLUE's folder, the task's own folder in it, or `tfds:glue`."""
    require_choice("task", task, GLUE)
    if not is_path(data):
        raise UserError("--task reads GLUE's folder. For rows in memory, drop it and give --dev.")
    layout, sources, examples = GLUE[task], [], {}
    for split in (*layout.dev_splits, "train"):
        source = RowSource(_glue_split(task, data, split), encoding)
        if task == "cola" and source.path and source.is_plain_text and _is_headless(source):
            records = source.noted(tables.read_headless_tsv(source.path, _COLA_HEADER, encoding))
            rows = labelled_rows.from_records(source, records, [layout.texts], layout.label)
        else:
            rows = labelled_rows.read(source, [layout.texts], layout.label)
        examples[split] = _examples(source.name, rows, layout.classes, numbered=True)
        sources.append(source)
    train = examples.pop("train")
    found = LabelledData(layout.classes, layout.metrics, train, examples)
    return _with_summary(found, [sources[-1], *sources[:-1]])


def read_own(
    train: LabelledRows,
    dev: LabelledRows,
    columns: Sequence[str] = (),
    regression: bool = False,
    encoding: str = "utf-8",
) -> LabelledData:
    """`columns` names one or two text columns and then the label; by default, the usual names."""
    texts: Sequence[Texts] = _OWN_TEXTS
    label: Aliases = _OWN_LABEL
    if named := tables.column_names(columns):
        if len(named) not in (2, 3):
            raise UserError("--columns takes one or two text columns, and then the label's.")
        texts, label = [tuple((name,) for name in named[:-1])], (named[-1],)
    sources = [
        RowSource(train, encoding, "the training data"),
        RowSource(dev, encoding, "the dev data"),
    ]
    train_name, dev_name = (source.name for source in sources)
    train_rows, dev_rows = (labelled_rows.read(source, texts, label) for source in sources)
    if len({len(row.texts) for row in train_rows + dev_rows}) > 1:
        raise UserError(
            f"{train_name} and {dev_name} mix single sentences with pairs. Use --columns."
        )
    classes = () if regression else _classes(train_name, train_rows)
    found = LabelledData(
        classes,
        ("pearson", "spearman") if regression else ("accuracy", "macro_f1"),
        _examples(train_name, train_rows, classes, numbered=False),
        {"dev": _examples(dev_name, dev_rows, classes, numbered=False)},
    )
    found = _with_summary(found, sources)
    if half_empty := [row.place for row in train_rows + dev_rows if not all(row.texts)]:
        log.warning("%s: one of the two texts is empty.", abridged(half_empty, 2))
    known = {name for option in texts for aliases in option for name in aliases}
    known |= {*_OWN_LABEL, *_OTHER_INPUTS}
    rivals = [name for name in found.read["columns_unused"] if name in known]
    if rivals and not named:
        log.warning(
            "%s: unused columns that may hold a text or the label: %s. The columns used are %s; "
            "to choose, add --columns.",
            train_name,
            ", ".join(rivals),
            ", ".join(found.read["columns_used"]),
        )
    return found


def _classes(source: str, rows: Iterable[LabelledRow]) -> tuple[str, ...]:
    classes = tuple(sorted({row.label for row in rows}))
    fractional = any(re.fullmatch(r"-?\d*[.,]\d+", name) for name in classes)
    if fractional or len(classes) > _MOST_CLASSES:
        raise UserError(f"The labels of {source} look like scores. Add --regression, if they are.")
    if len(classes) == 1:
        raise UserError(f"Every row of {source} has the label {classes[0]!r}.")
    # SNLI marks a row without a gold label with "-", and Hugging Face's copy of it with -1.
    unlabelled = "-1" if classes == ("-1", "0", "1", "2") else "-"
    if unlabelled in classes and "+" not in classes:
        log.warning(
            "%s: %r is read as a class. If it means no label, remove those rows.",
            source,
            unlabelled,
        )
    return classes


def _with_summary(data: LabelledData, sources: Sequence[RowSource]) -> LabelledData:
    splits = {"train": data.train, **data.dev}
    counts = {f"{split}_rows": len(rows) for split, rows in splits.items()}
    if data.classes:
        counts["classes"] = len(data.classes)
    if half_empty := sum(not all(row.texts) for rows in splits.values() for row in rows):
        counts["rows_with_an_empty_text"] = half_empty
    texts_by_row = ("".join(row.texts) for rows in splits.values() for row in rows)
    if unbroken := sum("\N{NO-BREAK SPACE}" in text for text in texts_by_row):
        counts["rows_with_a_no_break_space"] = unbroken
        log.warning(
            "%d rows have a no-break space. It is kept, and some tokenizers do not take it for a "
            "space.",
            unbroken,
        )
    texts, label = data.train[0]
    first: dict[str, Any] = dict(zip(("text", "second_text"), texts, strict=False))
    first["label"] = data.classes[int(label)] if data.classes else label
    read = summaries.summarise(sources, counts, first)
    return data._replace(read=read | {"classes": list(data.classes)})


def _glue_split(task: str, data: PathLike, split: str) -> PathLike:
    hub_split = split.replace("dev", "validation")
    if tfds.is_tfds(data):
        return f"{str(data).partition('/')[0]}/{task}@{hub_split}"
    folder = _task_folder(task, local_path(data))
    if found := task_folders.split_files(folder, tables.TABLE_EXTENSIONS, split, hub_split):
        return found[0]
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


def _is_headless(source: RowSource) -> bool:
    lines = tables.top_lines(Path(source.name), source.encoding)
    first = next((line for line in lines if line.strip()), "")
    return re.match(r"[^\t]*\t[01]\t", first) is not None


def _examples(
    source: str,
    rows: Iterable[LabelledRow],
    classes: Sequence[str],
    numbered: bool,
) -> list[Example]:
    """`numbered` accepts a class's index in place of its name."""
    indices = {name: index for index, name in enumerate(classes)}
    indices |= {str(index): index for index in range(len(classes)) if numbered}
    examples = []
    for place, sentences, name in rows:
        if not classes and re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", name):
            raise UserError(f"{place}: the comma in {name} is ambiguous. Use a decimal point only.")
        try:
            label = indices[name] if classes else float(name.replace(",", "."))
        except (KeyError, ValueError):
            label = math.nan
        if not math.isfinite(label):
            expected = f"one of {abridged(classes)}" if classes else "a number"
            raise UserError(f"{place}: the label {name!r} is not {expected}.")
        examples.append(Example(sentences, label))
    if not examples:
        raise UserError(f"{source} has no rows.")
    return examples
