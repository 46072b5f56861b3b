"""Writing a testbed: lines in McCoy's layout, their trees, and a dataset to train on."""

import itertools
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from syntaxjax.corpus.datasets.prepare import prepare
from syntaxjax.corpus.grammars.tasks import TASKS, draw_sets
from syntaxjax.corpus.readers.files import hash_of_files
from syntaxjax.corpus.readers.treebank import format_sentence
from syntaxjax.corpus.synthetic import DESCRIPTION_LABEL, SYNTHETIC_LABEL
from syntaxjax.corpus.tokenizers.training import word_level
from syntaxjax.errors import UserError, require_choice
from syntaxjax.eval_data.rule_tests import TaskLine, find_tests, read_items, read_lines, set_files
from syntaxjax.storage.folders import claim
from syntaxjax.storage.paths import PathLike, local_path
from syntaxjax.storage.records import write_text

CENTRE_EMBEDDED, LINES = 0.03, 10_000
_RECORD, _VERSION = "testbed.json", 1
#: Fewer lines would lack some words, and more would not fit in a laptop's memory.
_FEWEST_LINES, _MOST_LINES = 500, 500_000


def testbed(
    out: PathLike,
    *,
    task: str | None = None,
    centre_embedded: float | None = None,
    lines: int | None = None,
    seed: int | None = None,
    inputs: PathLike | None = None,
    encoding: str = "utf-8",
) -> dict[str, str]:
    """Generates text that fits both a linear and a hierarchical rule, and tests that part them.

    `OUT/lines` has the files `TASK.train`, `.dev`, `.test` and `.gen` in McCoy's layout, and
    `OUT/trees` the same in CoNLL-U. `OUT/dataset` is ready for training, with one token for each
    word. No generated held-out line has the source of a line in another set.

    Args:
        out: A new folder, or this testbed's own.
        task: `questions`, the default, fronts an auxiliary. `tense` puts past verbs in the present.
        centre_embedded: The share of sentences whose subject has a relative clause; 0.03 by
            default. In `questions` it is a share of the declaratives, since no such question is
            trained on.
        lines: How many to train on; 10,000 by default.
        seed: The seed of the random draws; 0 by default.
        inputs: In place of generating, a folder with your own train and gen files in that layout,
            and any dev and test. Square brackets in the lines are read as their trees.
        encoding: Of your own files.

    Returns:
        The paths of the `dataset`, the `lines` and any `trees`.
    """
    folder = local_path(out)
    if inputs is None:
        share = CENTRE_EMBEDDED if centre_embedded is None else centre_embedded
        size = LINES if lines is None else lines
        return _generated(folder, task or "questions", share, size, seed or 0)
    if any(setting is not None for setting in (task, centre_embedded, lines, seed)):
        raise UserError(
            "--task, --centre_embedded, --lines and --seed generate text. Drop them, or --input."
        )
    return _of_own_files(folder, local_path(inputs), encoding)


def require_testbed(task: str, centre_embedded: float, lines: int) -> None:
    require_choice("The task", task, TASKS)
    if not 0 <= centre_embedded <= 1:
        raise UserError(
            f"centre_embedded is {centre_embedded:g}, but must be a share from 0 to 1, as 0.05 is."
        )
    if not _FEWEST_LINES <= lines <= _MOST_LINES:
        raise UserError(f"lines is {lines}, but must be from {_FEWEST_LINES} to {_MOST_LINES:,}.")


def _generated(
    folder: Path, task: str, centre_embedded: float, lines: int, seed: int
) -> dict[str, str]:
    require_testbed(task, centre_embedded, lines)
    _claim(folder, {"task": task, "centre_embedded": centre_embedded, "lines": lines, "seed": seed})
    sets, trees = draw_sets(task, centre_embedded, lines, seed), {}
    header = f"{SYNTHETIC_LABEL}\n{DESCRIPTION_LABEL}{_description(task, centre_embedded, lines)}\n"
    for name, drawn in sets.items():
        _write(folder / "lines" / f"{task}.{name}", (line.as_row() for line in drawn))
        blocks = (format_sentence(line.as_sentence()) for line in drawn)
        path = folder / "trees" / f"{task}_{name}.conllu"
        trees[name] = _write(path, [header, *blocks])
    made = _with_dataset(folder, trees, (line.as_row() for line in itertools.chain(*sets.values())))
    return made | {"trees": str(folder / "trees")}


def _description(task: str, centre_embedded: float, lines: int) -> str:
    name, embedding = {
        "questions": ("question formation", "declaratives"),
        "tense": ("tense reinflection", "sentences"),
    }[task]
    return (
        f"A grammar generated {lines:,} training lines of {name}, in which "
        f"{100 * centre_embedded:.3g}% of the {embedding} had a relative clause on the subject."
    )


def _of_own_files(folder: Path, own: Path, encoding: str) -> dict[str, str]:
    if "train" not in (paths := set_files(own)):
        raise UserError(f"{own} is not a folder with a training set, such as question.train.")
    read_items(find_tests(own), encoding)  # a fault in them is found before any training
    sets = {name: read_lines(path, encoding) for name, path in paths.items()}
    has_trees = any(line != line.without_brackets() for line in sets["train"])
    for_training = {
        name: list(map(_as_tree if has_trees else _as_text, sets[name]))
        for name in ("train", "dev")
        if name in sets
    }
    _claim(folder, {"input": sorted(map(hash_of_files, paths.values()))})
    for name, lines in sets.items():
        _write(folder / "lines" / f"own.{name}", (_as_text(line, "\t") for line in lines))
    kind, extension = ("trees", "mrg") if has_trees else ("text", "txt")
    parts: dict[str, Path] = {
        name: _write(folder / kind / f"{name}.{extension}", texts)
        for name, texts in for_training.items()
    }
    made = _with_dataset(folder, parts, map(_as_text, itertools.chain(*sets.values())))
    return made | {"trees": str(folder / kind)} if has_trees else made


def _as_text(line: TaskLine, before_target: str = " ") -> str:
    line = line.without_brackets()
    return f"{' '.join(line.prompt)}{before_target}{' '.join(line.target)}\n"


def _as_tree(line: TaskLine) -> str:
    """In Penn brackets. The source, the instruction and the target are the root's children."""

    def bracketed(words: Sequence[str]) -> str:
        depths = [*itertools.accumulate((word == "[") - (word == "]") for word in words)]
        if "[" not in words or min(depths) < 0 or depths[-1]:
            raise UserError(
                f"{line.place}: its brackets are missing or do not match. Give the source and the "
                "target of every line a tree, as in '[ [ the hen ] [ does rest ] . ]'."
            )
        spellings = {"[": "(X", "]": ")", "(": "-LRB-", ")": "-RRB-"}
        return f"(X {' '.join(spellings.get(word, word) for word in words)} )"

    return f"(ROOT {bracketed(line.source)} {line.instruction} {bracketed(line.target)})\n"


def _claim(folder: Path, settings: Mapping[str, object]) -> None:
    claim(folder, _RECORD, {"format_version": _VERSION, **settings}, same=list(settings))


def _write(path: Path, texts: Iterable[str]) -> Path:
    path.parent.mkdir(exist_ok=True)
    write_text(path, "".join(texts))
    return path


def _with_dataset(
    folder: Path, parts: Mapping[str, Path], all_text: Iterable[str]
) -> dict[str, str]:
    dataset = folder / "dataset"
    with tempfile.TemporaryDirectory() as tokenizer:
        word_level(all_text).save(Path(tokenizer))
        prepare(parts["train"], dataset, dev=parts.get("dev", ()), tokenizer=tokenizer)
    return {"dataset": str(dataset), "lines": str(folder / "lines")}
