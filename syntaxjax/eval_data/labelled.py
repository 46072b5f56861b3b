"""Labelled sentences and sentence pairs, for classification and regression."""

import collections
import logging
import math
import re
import reprlib
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from syntaxjax.errors import UserError, abridged
from syntaxjax.eval_data.classes import classes_of, one_spelling
from syntaxjax.eval_data.stray_rows import StrayRows
from syntaxjax.eval_data.tables import (
    Cell,
    NamedRows,
    ReadSummary,
    Row,
    RowSource,
    column_names,
    first_present,
    is_empty,
    summarise,
    tidied,
)
from syntaxjax.storage.paths import PathLike

log = logging.getLogger(__name__)

Label: TypeAlias = str | float | bool
#: A file or a TFDS name; or a DataFrame, dictionaries, (text, label) or (text1, text2, label).
LabelledRows: TypeAlias = (
    PathLike | NamedRows | Iterable[tuple[str, Label]] | Iterable[tuple[str, str, Label]]
)
#: For each of the one or two columns of text, the names that it may have.
TextColumns: TypeAlias = tuple[tuple[str, ...], ...]

_USUAL_TEXTS: Sequence[TextColumns] = (
    (("sentence1", "sentence_1", "text1", "text_a", "premise", "question1", "question"),
     ("sentence2", "sentence_2", "text2", "text_b", "hypothesis", "question2", "sentence")),
    (("text", "sentence", "text1", "text_1"),
     ("text_pair", "sentence_pair", "text2", "text_2", "text_b", "sentence2")),
    (("passage", "paragraph"), ("question_and_answer",)),
    (("text",), ("spans",)),
    (("text", "sentence"),),
    (("question",), ("passage",)),
)  # fmt: skip
_USUAL_LABELS = ("label", "class", "score", "target")
# A task that has one of these columns can seldom be solved without it.
_OTHER_INPUTS = ("word", "context", "answer", "aspect", "choice1", "choice2", "title")


class LabelledRow(NamedTuple):
    place: str
    texts: tuple[str, ...]
    label: str


class LabelledExample(NamedTuple):
    texts: tuple[str, ...]
    label: float  # a class's index, or the value to regress on


class LabelledData(NamedTuple):
    classes: tuple[str, ...]
    metrics: tuple[str, ...]
    train: list[LabelledExample]
    dev: dict[str, list[LabelledExample]]
    read: ReadSummary


def read_own(
    train: LabelledRows,
    dev: LabelledRows,
    columns: Sequence[str] = (),
    regression: bool = False,
    encoding: str = "utf-8",
) -> LabelledData:
    """`columns` names one or two text columns and then the label; by default, the usual names."""
    named = column_names(columns)
    if len(named) not in (0, 2, 3):
        raise UserError("--columns takes one or two text columns, and then the label's.")
    texts = [tuple((name,) for name in named[:-1])] if named else _USUAL_TEXTS
    labels = named[-1:] or _USUAL_LABELS
    train_source = RowSource(train, encoding, "the training data")
    dev_source = RowSource(dev, encoding, "the dev data")
    train_rows = _own_rows(train_source, texts, labels)
    dev_rows = _own_rows(dev_source, texts, labels)
    if len({len(row.texts) for row in train_rows + dev_rows}) > 1:
        raise UserError(
            f"{train_source.name} and {dev_source.name} mix single sentences with pairs. "
            "Use --columns."
        )
    classes: tuple[str, ...] = ()
    if not regression:
        spellings = one_spelling(collections.Counter(row.label for row in train_rows + dev_rows))
        train_rows, dev_rows = (
            [row._replace(label=spellings[row.label]) for row in rows]
            for rows in (train_rows, dev_rows)
        )
        classes = classes_of(train_source.name, [(row.place, row.label) for row in train_rows])
    metrics = ("pearson", "spearman") if regression else ("accuracy", "macro_f1")
    splits = {"train": as_examples(train_rows, classes), "dev": as_examples(dev_rows, classes)}
    data = labelled_data([train_source, dev_source], splits, classes, metrics)

    if half_empty := [row.place for row in train_rows + dev_rows if not all(row.texts)]:
        log.warning("%s: one of the two texts is empty.", abridged(half_empty, 2))
    known = {name for option in texts for names in option for name in names}
    known |= {*_USUAL_LABELS, *_OTHER_INPUTS}
    rivals = [name for name in data.read["columns_unused"] if name in known]
    has_whole_labels = all(float(example.label).is_integer() for example in data.train)
    if regression and "score" in rivals and has_whole_labels and not named:
        raise UserError(
            f"{train_source.name} has labels that look like classes, and a column score. Name the "
            "texts and the column to regress on with --columns."
        )
    if rivals and not named:
        log.warning(
            "%s: unused columns that may hold a text or the label: %s. The columns used are %s; "
            "to choose, add --columns.",
            train_source.name,
            ", ".join(rivals),
            ", ".join(data.read["columns_used"]),
        )
    return data


def _own_rows(
    source: RowSource, options: Sequence[TextColumns], labels: Sequence[str]
) -> list[LabelledRow]:
    """Tidied and checked. A published task's rows stay as they are."""
    rows = read_labelled_rows(source, options, labels)
    strays = StrayRows(is_header=lambda cells: _is_header(cells, options, labels))
    rows = [row._replace(texts=tuple(map(tidied, row.texts))) for row in rows]
    for row in rows:
        strays.see(row.place, [*row.texts, row.label])
    strays.refuse_any()
    return rows


def _text_columns(present: Collection[str], options: Sequence[TextColumns]) -> list[str]:
    candidates = ([first_present(names, present) for names in option] for option in options)
    return next(filter(all, candidates), [])


def _is_header(
    present: Collection[str], options: Sequence[TextColumns], labels: Sequence[str]
) -> bool:
    return bool(first_present(labels, present) and _text_columns(present, options))


def read_labelled_rows(
    source: RowSource, options: Sequence[TextColumns], labels: Sequence[str]
) -> list[LabelledRow]:
    """Takes the first of the `options` whose columns are all present, and the first of `labels`."""
    if source.path and not source.path.is_file():
        raise UserError(f"{source.name} is not a file. For a GLUE folder, add --task.")

    def is_header(present: Collection[str]) -> bool:
        return _is_header(present, options, labels)

    # The first option of each length is enough for a message, and for naming a tuple's cells.
    by_length = {len(texts): [names[0] for names in (*texts, labels)] for texts in options[::-1]}
    usual = sorted(by_length.values(), key=len)
    needs = "the columns " + "; or ".join(", ".join(names) for names in usual)
    if len(options) == 1:
        rows = source.rows(is_header, needs, usual)
    else:  # the user has named neither a task nor columns
        needs += " (--columns names others)"
        rows = source.rows(is_header, needs, usual, reshape=_flat_superglue_rows)

    labelled = []
    for row in rows:
        columns, label_column = _text_columns(row.cells, options), first_present(labels, row.cells)
        source.use(*columns, label_column)
        texts = tuple(_text(row, column) for column in columns)
        # One side may be empty, as it is in a few of QQP's pairs.
        if not any(texts):
            raise UserError(f"{row.place}: no text. Add it, or remove the row.")
        labelled.append(LabelledRow(row.place, texts, _label(row, label_column)))
    if not labelled:
        raise UserError(f"{source.name} has no rows.")
    return labelled


def _flat_superglue_rows(row: dict[str, Cell]) -> list[dict[str, Cell]]:
    """Flat rows with a second text: `question_and_answer` for MultiRC, and `spans` for WSC.

    WiC's word goes before its first sentence. Other rows stay as they are, and so do broken ones,
    which then lack the columns needed.
    """
    passage: Any = row.get("passage")
    try:
        answers = [
            row
            | {"passage": passage["text"], "question": question["question"]}
            | {"answer": answer["text"], "label": answer["label"]}
            for question in passage["questions"]
            for answer in question["answers"]
        ]
    except (KeyError, TypeError):
        answers = [dict(row)]
    # Hugging Face and TFDS give both tasks flat already.
    for flat in answers:
        if "question" in flat and "answer" in flat and ("passage" in flat or "paragraph" in flat):
            parts = [flat.pop("question"), flat.pop("answer")]
            flat["question_and_answer"] = _joined(parts)
        if isinstance(target := flat.get("target"), dict) and "span1_text" in target:
            del flat["target"]
            flat |= target
        if {"word", "sentence1", "sentence2"} <= flat.keys():
            flat["sentence1"] = _joined([flat.pop("word"), ":", flat["sentence1"]])
        if "span1_text" in flat and "span2_text" in flat:
            spans = flat.pop("span2_text"), flat.pop("span1_text")
            is_nested = any(isinstance(span, list | dict) for span in spans)
            flat["spans"] = [*spans] if is_nested else 'Does "{}" refer to "{}"?'.format(*spans)
    return answers


def _joined(parts: list[Cell]) -> Cell:
    """Parts that are not text stay a list, which the reader then refuses."""
    if any(isinstance(part, list | dict) for part in parts):
        return parts
    return " ".join(str(part) for part in parts if not is_empty(part))


def _text(row: Row, column: str) -> str:
    """A list of tokens is joined with spaces."""
    value = row.cells[column]
    if isinstance(value, list) and all(isinstance(token, str) for token in value):
        return " ".join(map(str, value)).strip()
    return "" if is_empty(value) else row.text(column)


def _label(row: Row, column: str) -> str:
    """`Yes ` and `'yes'` are `yes`, and `1.0` is `1`."""
    value = row.cells[column]
    if is_empty(value):
        raise UserError(f"{row.place}: no label. Add it, or remove the row.")
    if isinstance(value, list | dict):
        raise UserError(
            f"{row.place}: {column} holds {reprlib.repr(value)}, but a row has one label. Name its "
            "column with --columns."
        )
    if not (name := row.name(column)):
        raise UserError(
            f"{row.place}: the label {value!r} stands for a missing value. Label the row or "
            "remove it; if this is a class, give it another name."
        )
    name = unicodedata.normalize("NFKC", name).casefold().replace("\N{MINUS SIGN}", "-")
    name = name.strip("'\"\u2018\u2019\u201c\u201d ") or name
    return re.sub(r"^([-+]?\d+)(\.0*|,00?)$", r"\1", name)


def as_examples(
    rows: Iterable[LabelledRow], classes: Sequence[str], allow_indices: bool = False
) -> list[LabelledExample]:
    """Without `classes`, labels are numbers. `allow_indices` accepts a class's index as a label."""
    indices = {name: index for index, name in enumerate(classes)}
    if allow_indices:
        indices |= {str(index): index for index in range(len(classes))}
    examples = []
    for place, texts, name in rows:
        if not classes and re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", name):
            raise UserError(f"{place}: the comma in {name} is ambiguous. Use a decimal point only.")
        try:
            label = indices[name] if classes else float(name.replace(",", "."))
        except (KeyError, ValueError):
            label = math.nan
        if not math.isfinite(label):
            expected = f"one of {abridged(classes)}" if classes else "a number"
            raise UserError(f"{place}: the label {name!r} is not {expected}.")
        examples.append(LabelledExample(texts, label))
    return examples


def labelled_data(
    sources: Sequence[RowSource],
    splits: Mapping[str, list[LabelledExample]],
    classes: tuple[str, ...],
    metrics: tuple[str, ...],
) -> LabelledData:
    """Puts `train` and the other splits together with a summary, and logs that."""
    counts = {f"{split}_rows": len(examples) for split, examples in splits.items()}
    if classes:
        counts["classes"] = len(classes)
    texts_by_row = [example.texts for examples in splits.values() for example in examples]
    if half_empty := sum(not all(texts) for texts in texts_by_row):
        counts["rows_with_an_empty_text"] = half_empty
    if repeated := sum(len(examples) - len(set(examples)) for examples in splits.values()):
        counts["repeated_rows"] = repeated
    texts, label = splits["train"][0]
    first: dict[str, str | float] = dict(zip(("text", "second_text"), texts, strict=False))
    first["label"] = classes[int(label)] if classes else label
    read = summarise(sources, counts, first)
    read["classes"] = list(classes)
    dev = {split: examples for split, examples in splits.items() if split != "train"}
    return LabelledData(classes, metrics, splits["train"], dev, read)
