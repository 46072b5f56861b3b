"""The tasks that a T5 is fine-tuned on: their files, splits, metrics and the paper's settings."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from syntaxjax.corpus import files
from syntaxjax.corpus.readers import TREEBANK_EXTENSIONS
from syntaxjax.corpus.sentence import NO_HEAD, ROOT, Word
from syntaxjax.corpus.source_target import Pair, read_arities, read_chunks, read_pairs
from syntaxjax.corpus.tables import TABLE_EXTENSIONS, column_name
from syntaxjax.corpus.treebank import read_treebank
from syntaxjax.errors import UserError, require_choice
from syntaxjax.seq2seq import metrics
from syntaxjax.seq2seq.rules import OPERATION_NAMES, Rules
from syntaxjax.seq2seq.transformations import apply_rules, read_rules
from syntaxjax.storage import PathLike, local_path


class Settings(NamedTuple):
    shots: int | None
    batch_size: int
    epochs: int
    scored_epochs: int


OWN = "own"
_FEW_SHOT, _COGS = Settings(100, 16, 80, 10), Settings(None, 24, 50, 1)
_STYLE_FOLDERS = {"passivisation": "atp", "verb_emphasis": "vem", "adjective_emphasis": "aem"}
SETTINGS = {
    "chunking": _FEW_SHOT,
    **dict.fromkeys(_STYLE_FOLDERS, _FEW_SHOT),
    "slog": _COGS,
    "cogs": _COGS,
    "atis": Settings(None, 16, 50, 1),
    "transformation": Settings(None, 16, 10, 1),
    OWN: Settings(None, 16, 10, 1),
}

# Of the synthetic task. A relation must be in more than 600 of 5,000 sentences.
_SENTENCES, _MOST_WORDS, _TRAINING_SHARE, _RULES, _FREQUENT = 5000, 40, 0.8, 5, 0.12


class Splits(NamedTuple):
    """An empty `test` stands for the pairs that the draw from `train` leaves."""

    train: list[Pair]
    test: list[Pair]
    dev: Sequence[Pair] = ()
    rules: Rules | None = None


class Downstream(NamedTuple):
    splits: Callable[[int], Splits]  # by seed
    scorer: metrics.Scorer
    counts: Mapping[str, int] = {}


def task_name(task: str | None) -> str:
    name = column_name(task or OWN).replace("passivization", "passivisation")
    require_choice("A T5's task", name, SETTINGS)
    return name


@dataclasses.dataclass(frozen=True)
class TaskFiles:
    data: PathLike
    test: PathLike | None = None
    dev: PathLike | None = None
    columns: Sequence[str] = ()
    arities: PathLike | None = None
    rules: str | Rules | None = None
    encoding: str = "utf-8"

    def read(self, task: str, most_rules: int = _RULES) -> Downstream:
        for option, owner in (("arities", "atis"), ("rules", "transformation")):
            if getattr(self, option) and task != owner:
                raise UserError(f"--{option} is for --task {owner}.")
        if task == "transformation":
            if self.test or self.dev or self.columns:
                raise UserError("This task splits --data itself. Drop --test, --dev and --columns.")
            return self._transformation(min(most_rules, _RULES))
        if task in _STYLE_FOLDERS:
            return self._pooled(task)
        if task == OWN and not self.test:
            raise UserError("Name a task with --task, or your own held-out rows with --test.")
        if task == "atis" and not self.arities:
            raise UserError("ATIS needs --arities, a table with the columns symbol and arity.")

        def read(path: PathLike) -> list[Pair]:
            if task == "chunking":
                return read_chunks(local_path(path), self.encoding)
            return read_pairs(local_path(path), self.columns, self.encoding)

        extensions = (".txt",) if task == "chunking" else TABLE_EXTENSIONS
        named = functools.partial(_split_file, local_path(self.data), extensions)
        in_folder = task != OWN and not local_path(self.data).is_file()
        dev = self.dev or (named("dev|valid|validation") if in_folder and task == "atis" else None)
        splits = Splits(
            read(named("train") if in_folder else self.data),
            read(self.test or named(r"(.*_)?gen(_.*)?", "test")),
            read(dev) if dev else (),
        )
        scorer: metrics.Scorer = metrics.cogs_scores
        if self.arities:
            arities = read_arities(local_path(self.arities), self.encoding)
            scorer = functools.partial(metrics.funql_scores, arities)
        scorer = {"chunking": metrics.chunk_scores, OWN: metrics.text_scores}.get(task, scorer)
        return Downstream(lambda seed: splits, scorer)

    def _pooled(self, task: str) -> Downstream:
        """StylePTB's own test files are tiny, and share sources with its training files."""
        if self.test or self.dev:
            raise UserError(
                f"{task} tests on the pairs that it does not draw. Drop --test and --dev."
            )
        path, wanted = local_path(self.data), _STYLE_FOLDERS[task]
        inside = {each.name.lower(): each for each in path.glob("*")}
        path = inside.get(wanted, path)
        if path.name.lower() != wanted and {path.name.lower(), *inside} & {
            *_STYLE_FOLDERS.values()
        }:
            raise UserError(
                f"{task} needs StylePTB's folder {wanted.upper()}, and {path} is not it."
            )
        found = files.find_files(path, TABLE_EXTENSIONS, recursive=False)
        pairs = [pair for file in found for pair in read_pairs(file, self.columns, self.encoding)]
        first: dict[str, Pair] = {}
        for pair in pairs:
            first.setdefault(pair.source, pair)
        counts = {"repeated_sources_removed": len(pairs) - len(first)}
        return Downstream(lambda seed: Splits([*first.values()], []), metrics.text_scores, counts)

    def _transformation(self, rule_count: int) -> Downstream:
        trees: dict[str, tuple[Sequence[Word], str]] = {}
        sentences = 0
        for path in files.find_files(self.data, TREEBANK_EXTENSIONS):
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

        def splits(seed: int) -> Splits:
            generator = np.random.default_rng(seed)
            drawn = generator.permutation(frequent)[:rule_count].tolist()
            rules = given or {name: str(generator.choice(OPERATION_NAMES[1:])) for name in drawn}
            pairs = [
                Pair(source, " ".join(apply_rules(words, rules)), place=place)
                for source, (words, place) in trees.items()
            ]
            cut = int(_TRAINING_SHARE * len(pairs))
            return Splits(pairs[:cut], pairs[cut:], rules=rules)

        return Downstream(splits, metrics.edit_scores, {"sentences_unused": sentences - len(trees)})


def _split_file(folder: Path, extensions: Collection[str], *stems: str) -> Path:
    """The file whose name matches the first of `stems` that any matches."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a task's folder. With a single file, add --test.")
    tables = [path for path in sorted(folder.iterdir()) if files.extension(path) in extensions]
    for stem in stems:
        found = [path for path in tables if re.fullmatch(stem, files.stem(path).lower())]
        if len(found) > 1:
            raise UserError(f"{folder} has both {found[0].name} and {found[1].name}. Name a file.")
        if found:
            return found[0]
    raise UserError(
        f"{folder} has no {stems[-1].partition('|')[0]} file ({', '.join(extensions)})."
    )


def draw(splits: Splits, shots: int | None, test_limit: int | None, seed: int) -> Splits:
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
