"""Tests of hierarchical generalisation in McCoy's layout, and the word that decides each line.

A line is `SOURCE INSTRUCTION<tab>TARGET`. The deciding word is the first word of a question, or the
main verb of a sentence that is put in another tense.
"""

import collections
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from syntaxjax.corpus.readers import files
from syntaxjax.errors import UserError, abridged
from syntaxjax.eval_data.source_target import pairs_of
from syntaxjax.eval_data.tables import RowSource
from syntaxjax.storage.paths import local_path

_BRACKETS = ("[", "]")
_RELATIVE_PRONOUNS = ("that", "who", "whom", "which")
_SET_NAME = re.compile(
    r"(.*[._-])?(train|dev|test|gen)(\.(tsv|csv|txt|jsonl|parquet))?(\.gz)?", re.I
)


class TaskLine(NamedTuple):
    source: list[str]
    instruction: str
    target: list[str]
    place: str  # for messages

    @property
    def prompt(self) -> list[str]:
        return [*self.source, self.instruction]

    def without_brackets(self) -> "TaskLine":
        source, target = ([w for w in x if w not in _BRACKETS] for x in (self.source, self.target))
        return self._replace(source=source, target=target)


class Item(NamedTuple):
    line: TaskLine
    deciding: int  # that word's place in the target, from 0
    linear: str  # what the linear rule writes there, if the rules disagree; empty if unknown


def set_files(folder: Path) -> dict[str, Path]:
    """By the set's name, the files such as `question.gen` or `gen.tsv` that a folder has."""
    found = collections.defaultdict(list)
    for path in sorted(folder.glob("[!.]*")):
        if path.is_file() and (match := _SET_NAME.fullmatch(path.name)):
            found[match[2].lower()].append(path)
    for name, paths in found.items():
        if len(paths) > 1:
            raise UserError(
                f"{folder} has several {name} sets: {abridged([path.name for path in paths])}. "
                "Copy the files of one task to a folder of their own."
            )
    return {name: paths[0] for name, paths in found.items()}


def find_tests(data: files.Paths) -> dict[str, Path]:
    """`gen`, and `test` if there is one. A file that is named alone is the generalisation set."""
    names = files.as_list(data)
    if len(names) != 1:
        raise UserError("Name one folder with a gen set and a test set, or the gen set's file.")
    path = local_path(names[0])
    if not path.exists():
        raise UserError(f"{names[0]}: no such file or folder.")
    if not path.is_dir():
        return {"gen": path}
    found = set_files(path) or set_files(path / "lines")  # a testbed has them there
    if "gen" not in found:
        raise UserError(
            f"{path} has no generalisation set, such as question.gen or gen.tsv. If it has another "
            "name, name the file itself."
        )
    return {name: found[name] for name in ("gen", "test") if name in found}


def read_lines(path: Path, encoding: str = "utf-8") -> list[TaskLine]:
    """With any brackets. A table with the columns source and target will do as well."""
    lines = []
    for pair in pairs_of(RowSource(path, encoding)):
        *source, instruction = pair.source.split()
        if not source or not any(map(str.isalpha, instruction)):
            raise UserError(
                f"{pair.place}: the source must end in a word that says what to do with it, as in "
                "'the hen does rest . quest'."
            )
        lines.append(TaskLine(source, instruction, pair.target.split(), pair.place))
    return lines


def read_items(paths: Mapping[str, Path], encoding: str = "utf-8") -> dict[str, list[Item]]:
    """By set, the lines whose instruction is not to copy."""
    sets = {}
    for name, path in paths.items():
        lines = [line.without_brackets() for line in read_lines(path, encoding)]
        # "They read" is the same in both tenses, so a line is judged by its instruction.
        changing = {line.instruction for line in lines if line.target != line.source}
        sets[name] = [line for line in lines if line.instruction in changing]
        if not sets[name]:
            raise UserError(f"Every line of {path} copies its source, so none tests a rule.")
    auxiliaries, forms = set[str](), collections.defaultdict(set)
    for line in (line for lines in sets.values() for line in lines):
        _require_known_task(line)
        if _is_question(line):
            auxiliaries.add(line.target[0])
            continue
        for past, present in zip(line.source, line.target, strict=True):
            forms[past].add(present)
    verbs = {past: presents for past, presents in forms.items() if presents != {past}}
    return {
        name: [_question(x, auxiliaries) if _is_question(x) else _tense(x, verbs) for x in lines]
        for name, lines in sets.items()
    }


def _is_question(line: TaskLine) -> bool:
    return line.target[0] != line.source[0]


def _require_known_task(line: TaskLine) -> None:
    """A question has its source's words but for the final mark, and a tense as many words."""
    is_as_long = len(line.source) == len(line.target) > 0
    has_same_words = sorted(line.source[:-1]) == sorted(line.target[:-1])
    if not is_as_long or (_is_question(line) and not has_same_words):
        raise UserError(
            f"{line.place}: the target neither moves a word of its source to the front, nor "
            "reinflects its verbs. Set words and marks apart by spaces, in one letter case."
        )


def _question(line: TaskLine, auxiliaries: Collection[str]) -> Item:
    return Item(line, 0, next((word for word in line.source if word in auxiliaries), ""))


def _tense(line: TaskLine, verbs: Mapping[str, set[str]]) -> Item:
    """The linear rule's word is the verb's other form, if the files have just one."""
    if (main := _main_verb(line.source, verbs)) is None:
        raise UserError(
            f"{line.place}: no verb changes outside a relative clause, so no word decides between "
            "the rules. Remove the line."
        )
    others = verbs[line.source[main]] - {line.target[main]}
    return Item(line, main, others.pop() if len(others) == 1 else "")


def _main_verb(words: Sequence[str], verbs: Collection[str]) -> int | None:
    """The place of the first verb that no relative pronoun is waiting for."""
    open_clauses = 0
    for place, word in enumerate(words):
        if word in _RELATIVE_PRONOUNS:
            open_clauses += 1
        elif word in verbs:
            if not open_clauses:
                return place
            open_clauses -= 1
    return None
