"""The tasks that a T5 is fine-tuned on: their files, splits, metrics and the paper's settings."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from syntaxjax.corpus.readers import files
from syntaxjax.corpus.readers.passages import TREEBANK_EXTENSIONS
from syntaxjax.corpus.readers.treebank import read_treebank
from syntaxjax.corpus.sentence import NO_HEAD, ROOT, Word
from syntaxjax.errors import UserError, require_choice
from syntaxjax.eval_data import source_target, task_folders
from syntaxjax.eval_data.source_target import SourceTarget, SourceTargetRows
from syntaxjax.eval_data.tables import (
    TABLE_EXTENSIONS,
    ReadSummary,
    RowSource,
    is_given,
    is_path,
    summarise,
)
from syntaxjax.step import metrics
from syntaxjax.step.transformations import OPERATION_NAMES, Rules, apply_rules, read_rules
from syntaxjax.storage.paths import PathLike, local_path


class PaperSettings(NamedTuple):
    shots: int | None = None
    batch_size: int = 16
    epochs: int = 10
    scored_epochs: int = 1


OWN = "own"
_FEW_SHOT = PaperSettings(shots=100, batch_size=16, epochs=80, scored_epochs=10)
_COGS = PaperSettings(batch_size=24, epochs=50)
_STYLE_FOLDERS = {"passivisation": "atp", "verb_emphasis": "vem", "adjective_emphasis": "aem"}
SETTINGS = {
    "chunking": _FEW_SHOT,
    **dict.fromkeys(_STYLE_FOLDERS, _FEW_SHOT),
    "slog": _COGS,
    "cogs": _COGS,
    "atis": PaperSettings(epochs=50),
    "transformation": PaperSettings(),
    OWN: PaperSettings(),
}

# Of the synthetic task. A relation must be in more than 600 of 5,000 sentences.
_SENTENCES, _MOST_WORDS, _TRAINING_SHARE, _RULES, _FREQUENT = 5000, 40, 0.8, 5, 0.12


class TaskSplits(NamedTuple):
    """An empty `test` stands for the pairs that the draw from `train` leaves."""

    train: list[SourceTarget]
    test: list[SourceTarget]
    dev: Sequence[SourceTarget] = ()
    rules: Rules | None = None


class TaskData(NamedTuple):
    splits: Callable[[int], TaskSplits]  # by seed
    scorer: metrics.Scorer
    counts: Mapping[str, int] = {}
    read: ReadSummary | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class TaskFiles:
    data: SourceTargetRows
    test: SourceTargetRows | None = None
    dev: SourceTargetRows | None = None
    columns: Sequence[str] = ()
    arities: PathLike | None = None
    rules: str | Rules | None = None
    encoding: str = "utf-8"

    def read(self, task: str, most_rules: int = _RULES) -> TaskData:
        for option, owner in (("arities", "atis"), ("rules", "transformation")):
            if getattr(self, option) and task != owner:
                raise UserError(f"--{option} is for --task {owner}.")
        has_held_out = is_given(self.test) or is_given(self.dev)
        if task == "transformation":
            if has_held_out or self.columns:
                raise UserError("This task splits --data itself. Drop --test, --dev and --columns.")
            return self._transformation(min(most_rules, _RULES))
        if task in _STYLE_FOLDERS:
            if has_held_out:
                raise UserError(
                    f"{task} tests on the pairs that it does not draw. Drop --test and --dev."
                )
            return self._pooled(task)
        if task == OWN and not is_given(self.test):
            raise UserError("Name a task with --task, or your own held-out rows with --test.")
        if task == "atis" and not self.arities:
            raise UserError("ATIS needs --arities, a table with the columns symbol and arity.")

        tables = {
            split: RowSource(data, self.encoding, f"the {split} data")
            for split, data in self._by_split(task).items()
        }
        pairs = {split: self._pairs(task, table) for split, table in tables.items()}
        splits = TaskSplits(pairs["train"], pairs["test"], pairs.get("dev", ()))
        if task in ("cogs", "slog"):
            _require_variable_free([*splits.test, *splits.train, *splits.dev])
        scorer: metrics.Scorer = metrics.cogs_scores
        if self.arities:
            arities = source_target.read_arities(self.arities, self.encoding)
            scorer = functools.partial(metrics.funql_scores, arities)
        scorer = {"chunking": metrics.chunk_scores, OWN: metrics.text_scores}.get(task, scorer)
        sizes = {f"{split}_rows": len(rows) for split, rows in pairs.items()}
        read = summarise([*tables.values()], sizes, source_target.shown(splits.train[0]))
        return TaskData(lambda seed: splits, scorer, read=read)

    def _by_split(self, task: str) -> dict[str, SourceTargetRows]:
        """What the user has named, and otherwise the files of the task's folder."""
        named = {"train": self.data, "test": self.test, "dev": self.dev}
        by_split: dict[str, Any] = {split: data for split, data in named.items() if is_given(data)}
        if task == OWN or not is_path(self.data) or local_path(self.data).is_file():
            if "test" not in by_split:
                raise UserError("--data is not a task's folder, so name the test rows with --test.")
            return by_split | {"train": self.data}
        folder = local_path(self.data)
        extensions = (".txt",) if task == "chunking" else TABLE_EXTENSIONS
        by_split["train"] = task_folders.split_file(folder, extensions, "train")
        if "test" not in by_split:
            by_split["test"] = task_folders.held_out_file(folder, extensions)
        if "dev" not in by_split and task == "atis":
            by_split["dev"] = task_folders.split_file(folder, extensions, "dev|valid|validation")
        return by_split

    def _pairs(self, task: str, table: RowSource) -> list[SourceTarget]:
        if task == "chunking" and table.path and table.is_plain_text:
            table.format = "CoNLL-2000"
            return source_target.read_chunks(table.path, self.encoding)
        return source_target.pairs_of(table, self.columns)

    def _pooled(self, task: str) -> TaskData:
        """StylePTB's own test files are tiny, and share sources with its training files."""
        sources: Sequence[SourceTargetRows] = [self.data]
        if is_path(self.data):
            folder = task_folders.sub_folder(
                local_path(self.data), _STYLE_FOLDERS[task], _STYLE_FOLDERS.values(), task
            )
            sources = files.find_files(folder, TABLE_EXTENSIONS, recursive=False)
        tables = [RowSource(data, self.encoding) for data in sources]
        pairs = [pair for table in tables for pair in self._pairs(task, table)]
        first: dict[str, SourceTarget] = {}
        for pair in pairs:
            first.setdefault(pair.source, pair)
        counts = {"repeated_sources_removed": len(pairs) - len(first)}
        sizes = {"rows": len(first), **counts}
        read = summarise(tables, sizes, source_target.shown(pairs[0]))
        splits = TaskSplits([*first.values()], [])
        return TaskData(lambda seed: splits, metrics.text_scores, counts, read)

    def _transformation(self, rule_count: int) -> TaskData:
        paths: Sequence[Any] = self.data if isinstance(self.data, list | tuple) else [self.data]
        if not all(map(is_path, paths)):
            raise UserError("The task transformation needs trees. Give it a treebank's file.")
        treebanks = files.find_files(paths, TREEBANK_EXTENSIONS)
        trees: dict[str, tuple[Sequence[Word], str]] = {}
        sentences = 0
        for path in treebanks:
            for number, (_, words, _) in enumerate(read_treebank(path, self.encoding), 1):
                sentences += 1
                usable = all(word.head != NO_HEAD and word.lemma for word in words)
                if usable and len(words) <= _MOST_WORDS and len(trees) < _SENTENCES:
                    source = " ".join(word.form for word in words)
                    trees.setdefault(source, (words, f"{path}, sentence {number}"))
        if len(trees) < 2:
            raise UserError(f"{self.data} has too few short sentences with trees and lemmas.")
        having = collections.Counter(
            relation
            for words, _ in trees.values()
            for relation in {word.relation for word in words if word.head != ROOT}
        )
        frequent = sorted(name for name in having if having[name] > _FREQUENT * len(trees))
        given = read_rules(self.rules or {})
        for relation in given:
            require_choice("A relation", relation, sorted(having))

        def splits(seed: int) -> TaskSplits:
            generator = np.random.default_rng(seed)
            drawn = generator.permutation(frequent)[:rule_count].tolist()
            rules = given or {name: str(generator.choice(OPERATION_NAMES[1:])) for name in drawn}
            pairs = [
                SourceTarget(source, " ".join(apply_rules(words, rules)), place=place)
                for source, (words, place) in trees.items()
            ]
            cut = int(_TRAINING_SHARE * len(pairs))
            return TaskSplits(pairs[:cut], pairs[cut:], rules=rules)

        counts = {"sentences_unused": sentences - len(trees)}
        tables = [RowSource(path) for path in treebanks]
        for table in tables:
            table.format = "treebank"
        first = {"source": next(iter(trees))}
        read = summarise(tables, {"sentences": len(trees), **counts}, first)
        return TaskData(splits, metrics.edit_scores, counts, read)


def _require_variable_free(pairs: Sequence[SourceTarget]) -> None:
    if first := next((pair for pair in pairs if metrics.has_variables(pair.target)), None):
        raise UserError(
            f"{first.place}: the logical form has variables, as in COGS's own files. Tree match "
            "needs variable-free forms, such as 'sneeze ( agent = goat )', which SLOG publishes. "
            "To compare these forms as strings, drop --task and name files with --data and --test."
        )


def draw(splits: TaskSplits, shots: int | None, test_limit: int | None, seed: int) -> TaskSplits:
    """The seed draws the training pairs. It does not change the sample of a given test set."""
    order = np.random.default_rng(seed).permutation(len(splits.train))
    if shots and shots > len(order) - (not splits.test):
        raise UserError(f"There are {len(order)} pairs, too few to draw {shots}. Lower --limit.")
    chosen = set(order[:shots].tolist())
    pool = splits.test or splits.train
    sample = np.random.default_rng(2**31).permutation(len(pool)).tolist()
    tested = [index for index in sample if splits.test or index not in chosen][:test_limit]
    train = [splits.train[index] for index in sorted(chosen)]
    return splits._replace(train=train, test=[pool[index] for index in sorted(tested)])
