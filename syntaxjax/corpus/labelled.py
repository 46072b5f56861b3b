"""Reading labelled sentences and sentence pairs: GLUE, and a user's own tables."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from syntaxjax.corpus import files, tables, tfds
from syntaxjax.errors import UserError, require_choice
from syntaxjax.storage import local_path

_Aliases = tuple[str, ...]
_MOST_CLASSES = 1000


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a task's columns may be called, its classes (none for regression) and its metrics."""

    texts: tuple[_Aliases, ...]
    classes: tuple[str, ...]
    metrics: tuple[str, ...] = ("accuracy",)
    label: _Aliases = ("label",)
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
_OWN_TEXTS = (
    (("sentence1", "sentence_1", "text1", "text_a", "premise", "question1", "question"),
     ("sentence2", "sentence_2", "text2", "text_b", "hypothesis", "question2", "sentence")),
    (("text", "sentence"),),
)  # fmt: skip
_OWN_LABEL = ("label", "class", "score", "target")


class Example(NamedTuple):
    texts: tuple[str, ...]
    label: float  # a class's index, or the value to regress on


class LabelledData(NamedTuple):
    classes: tuple[str, ...]
    metrics: tuple[str, ...]
    train: list[Example]
    dev: dict[str, list[Example]]


def glue_name(spelling: str) -> str:
    """`sst2` for `SST-2`."""
    return re.sub(r"[^a-z0-9]", "", spelling.lower())


def read_glue(task: str, data: str, encoding: str = "utf-8") -> LabelledData:
    """`data` is GLUE's folder, the task's own folder in it, or `tfds:glue`."""
    require_choice("task", task, GLUE)
    layout = GLUE[task]

    def examples(split: str) -> list[Example]:
        if tfds.is_tfds(data):
            source = f"{data.partition('/')[0]}/{task}@{split.replace('dev', 'validation')}"
        else:
            source = str(_split_file(_task_folder(task, local_path(data)), split))
        if task == "cola" and _is_headless(source, encoding):
            records = tables.read_headless_tsv(Path(source), _COLA_HEADER, encoding)
        else:
            records = _records(source, [layout.texts], layout.label, encoding)
        return _examples(
            source, _cells(records, [layout.texts], layout.label), layout.classes, True
        )

    dev = {split: examples(split) for split in layout.dev_splits}
    return LabelledData(layout.classes, layout.metrics, examples("train"), dev)


def read_own(
    train: str, dev: str, columns: Sequence[str], regression: bool, encoding: str = "utf-8"
) -> LabelledData:
    """`columns` names one or two text columns and then the label; by default, the usual names."""
    texts: Sequence[tuple[_Aliases, ...]] = _OWN_TEXTS
    label: _Aliases = _OWN_LABEL
    if columns:
        if len(columns) not in (2, 3):
            raise UserError("--columns takes one or two text columns, and then the label's.")
        *named, label = ((tables.column_name(name),) for name in columns)
        texts = [tuple(named)]
    rows = {
        source: list(_cells(_records(source, texts, label, encoding), texts, label))
        for source in (train, dev)
    }
    if len({len(cells) for part in rows.values() for _, cells, _ in part}) > 1:
        raise UserError(f"{train} and {dev} mix single sentences with pairs. Use --columns.")
    classes = () if regression else tuple(sorted({name for _, _, name in rows[train]}))
    fractional = any(re.fullmatch(r"-?\d*[.,]\d+", name) for name in classes)
    if fractional or len(classes) > _MOST_CLASSES:
        raise UserError(f"The labels of {train} look like scores. Add --regression, if they are.")
    if len(classes) == 1:
        raise UserError(f"Every row of {train} has the label {classes[0]!r}.")
    training, held_out = (_examples(s, rows[s], classes, False) for s in (train, dev))
    metrics = ("pearson", "spearman") if regression else ("accuracy", "macro_f1")
    return LabelledData(classes, metrics, training, {"dev": held_out})


def _task_folder(task: str, folder: Path) -> Path:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. For a file of your own, drop --task.")
    inside = [path for path in sorted(folder.iterdir()) if glue_name(path.name) == task]
    if not inside and glue_name(folder.name) in GLUE.keys() - {task}:
        raise UserError(f"{folder} is named after another task than {task}.")
    if not inside and not any(folder.glob("[Tt][Rr][Aa][Ii][Nn].*")):
        raise UserError(f"{folder} has no folder for {task}, and no train.tsv.")
    return inside[0] if inside else folder


def _split_file(folder: Path, split: str) -> Path:
    for path in sorted(folder.iterdir()):
        if files.stem(path).lower() == split and files.extension(path) in tables.TABLE_EXTENSIONS:
            return path
    raise UserError(f"{folder} has no {split}.tsv.")


def _is_headless(source: str, encoding: str) -> bool:
    if tfds.is_tfds(source):
        return False
    first = next((line for _, line in files.read_lines(Path(source), encoding) if line.strip()), "")
    return re.match(r"[^\t]*\t[01]\t", first) is not None


def _text_columns(
    options: Sequence[tuple[_Aliases, ...]], present: Collection[str]
) -> list[str] | None:
    for texts in options:
        found = [name for aliases in texts if (name := tables.first_present(aliases, present))]
        if len(found) == len(texts):
            return found
    return None


def _records(
    source: str, texts: Sequence[tuple[_Aliases, ...]], label: _Aliases, encoding: str
) -> Iterator[tables.Record]:
    def is_header(present: Collection[str]) -> bool:
        return bool(_text_columns(texts, present) and tables.first_present(label, present))

    options = (", ".join(aliases[0] for aliases in (*option, label)) for option in texts)
    needs = "the columns " + "; or ".join(options)
    if not tfds.is_tfds(source):
        if not local_path(source).is_file():
            raise UserError(f"{source} is not a file. For a GLUE folder, add --task.")
        yield from tables.read_table(local_path(source), is_header, needs, encoding)
        return
    for number, cells in enumerate(tfds.read_records(source), 1):
        if not is_header(cells):
            raise UserError(f"{source} needs {needs}; has {', '.join(cells)}.")
        yield f"{source}, example {number}", cells


def _cells(
    records: Iterable[tables.Record], texts: Sequence[tuple[_Aliases, ...]], label: _Aliases
) -> Iterator[tuple[str, tuple[str, ...], str]]:
    for place, cells in records:
        values = [cells[name] for name in _text_columns(texts, cells) or ()]
        sentences = tuple("" if value is None else str(value).strip() for value in values)
        name = _label_name(cells[tables.first_present(label, cells) or ""])
        # One side may be empty, as it is in a few of QQP's pairs.
        if not any(sentences) or not name:
            raise UserError(
                f"{place}: no {'text' if name else 'label'}. Add it, or remove the row."
            )
        yield place, sentences, name


def _label_name(value: Any) -> str:
    """`Yes ` is `yes`, and `1.0` is `1`."""
    name = "" if value is None else str(value).strip().casefold()
    return re.sub(r"^(-?\d+)(\.0*|,00?)$", r"\1", name)


def _examples(
    source: str,
    rows: Iterable[tuple[str, tuple[str, ...], str]],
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
            expected = f"one of {files.abridged(classes)}" if classes else "a number"
            raise UserError(f"{place}: the label {name!r} is not {expected}.")
        examples.append(Example(sentences, label))
    if not examples:
        raise UserError(f"{source} has no rows.")
    return examples
