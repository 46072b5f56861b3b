"""Constituency trees in Penn Treebank brackets, which NLTK reads.

A tree's shape is kept as each word's `shared_brackets`. Of its labels, only the words' tags are.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from syntaxjax.corpus.readers import files
from syntaxjax.corpus.readers.reading import Malformed, ReadStatistics
from syntaxjax.corpus.sentence import MAX_SENTENCE_WORDS, Sentence, Word, universal_tag

EXTENSIONS = (".mrg", ".ptb", ".penn", ".tree", ".trees")
#: The historical corpora write traces, notes and numbers of sentences as if they were words.
_OTHER_CONVENTIONS = ".psd"
_LINES_LOOKED_AT, _TREES_LOOKED_AT = 20, 100
_NESTED = re.compile(r"\([^)]*\(")
_OUTER_BRACKET = re.compile(r"\s*\(\s*(\(|$|(ROOT|VROOT|TOP)\b)")
_ROOT_LABEL = re.compile(r"\s*\(\s*(root|top)\s*\(", re.IGNORECASE)
_LABEL = re.compile(r"\(\s*([^\s()]*)")
#: Between trees: comments, the Penn Treebank's copyright notice, and the Chinese one's SGML.
_REMARK = re.compile(r"\s*[#%;*<]")
_TRACE = "-NONE-"
_FUNCTION_TAGS = re.compile(r"(?<=\w)[-=|^].+")
_ESCAPE = re.compile(r"-[LR][RSC]B-|\\[/*]", re.IGNORECASE)
_ESCAPED = {
    "-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}",
    "\\/": "/", "\\*": "*",
}  # fmt: skip
_HOW_TO_WRITE_BRACKETS = "a bracket in the text must be written -LRB- or -RRB-"


class PennBlock(NamedTuple):
    """The lines of one tree, or of several that share a line."""

    source: str
    first_line: int
    text: str
    has_labels: bool


def is_penn(path: Path, encoding: str) -> bool:
    """By its extension or its first lines, since such files go by all kinds of names."""
    extension = files.extension(path)
    if extension in (*EXTENSIONS, _OTHER_CONVENTIONS):
        return extension in EXTENSIONS
    lines = itertools.islice(files.read_lines(path, encoding), _LINES_LOOKED_AT)
    first = [line.strip() for _, line in lines if line.strip() and not _REMARK.match(line)]
    if first and re.match(files.PENN_TREE_START, first[0]):
        return True
    return all(line[0] + line[-1] == "()" for line in first) and any(map(_NESTED.match, first))


def batches_of(path: Path, encoding: str, characters: int) -> Iterator[list[PennBlock]]:
    """Of about as many characters."""
    sample = itertools.islice(_tree_texts(path, encoding), _TREES_LOOKED_AT)
    has_labels = _have_labels([text for _, text in sample])
    batch, size = list[PennBlock](), 0
    for number, text in _tree_texts(path, encoding):
        if size >= characters:
            yield batch
            batch, size = [], 0
        batch.append(PennBlock(str(path), number, text, has_labels))
        size += len(text)
    yield batch


def _tree_texts(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Each tree after the number of its first line."""
    first_line, lines, depth = 0, list[str](), 0
    for number, line in files.read_lines(path, encoding):
        if not line.strip() or (depth <= 0 and _REMARK.match(line)):
            continue
        if lines and not _continues(lines[0], line, is_open=depth > 0):
            yield first_line, "\n".join(lines)
            lines, depth = [], 0
        first_line = first_line if lines else number
        lines.append(line)
        depth += line.count("(") - line.count(")")
    if lines:
        yield first_line, "\n".join(lines)


def _continues(first: str, line: str, is_open: bool) -> bool:
    """Whether the line belongs to the tree that starts with `first`.

    The layout decides. If the count of brackets did, one wrong bracket would spoil the next trees.
    """
    indents = [len(text) - len(text.lstrip()) for text in (first, line)]
    if indents[1] > indents[0] or line.lstrip().startswith(")"):
        return True
    lacks_the_outer_bracket = bool(_OUTER_BRACKET.match(first)) and not _OUTER_BRACKET.match(line)
    return is_open and (lacks_the_outer_bracket or not line.lstrip().startswith("("))


def _have_labels(trees: Sequence[str]) -> bool:
    """`(the dog)` is two words, and `(NN dog)` one. Most treebanks' labels are in capitals.

    >>> _have_labels(["(S (NN Mia) (VBD sang))"]), _have_labels(["((the dog) (is here))"])
    (True, False)
    """
    if all(map(_ROOT_LABEL.match, trees)):
        return True
    labels = [label for tree in trees for label in _LABEL.findall(tree)]
    in_capitals = sum(label.isascii() and label == label.upper() for label in labels if label)
    return 2 * in_capitals > len(labels)


def parse_blocks(
    blocks: Iterable[PennBlock], on_bad: Callable[[str], None], reading: ReadStatistics
) -> Iterator[Sentence]:
    """`on_bad` gets the message for each malformed tree."""
    for block in blocks:
        reading.add_fields(["labelled brackets" if block.has_labels else "unlabelled brackets"])
        try:
            sentences = read_trees(block.text, block.first_line, block.has_labels)
        except Malformed as error:
            on_bad(f"{block.source}, {error}")
            continue
        reading.counts["trees_without_words"] += sum(not tree.words for tree in sentences)
        yield from (sentence for sentence in sentences if sentence.words)


def read_trees(text: str, line: int, has_labels: bool) -> list[Sentence]:
    """Their text is their words, with spaces between them. `line` is for messages.

    >>> (tree,) = read_trees("(S (NP (DT The) (NN dog)) (VP (VBD ran)) (. .))", 1, True)
    >>> [(word.form, word.tag, word.shared_brackets) for word in tree.words]
    [('The', 'DET', 0), ('dog', 'NOUN', 2), ('ran', 'VERB', 1), ('.', 'PUNCT', 1)]
    """
    from nltk import Tree  # which takes a second

    opened, closed = text.count("("), text.count(")")
    if opened != closed:
        raise Malformed(
            line,
            f"the tree that starts here opens {opened} brackets and closes {closed} (a tree's "
            f"later lines must be indented, and {_HOW_TO_WRITE_BRACKETS})",
        )
    # Without the space, NLTK takes a word's last backslash to escape the bracket.
    text = text.replace(")", " )").replace("(", " (" if has_labels else " (X ")
    try:
        trees = Tree.fromstring(f"(FILE {text} )")
        if words := [tree for tree in trees if isinstance(tree, str)]:
            raise Malformed(line, f"{words[0][:40]!r} stands outside the brackets")
        return [_sentence(tree, line, has_labels) for tree in trees]
    except (ValueError, RecursionError):
        raise Malformed(line, "the brackets are out of order, or nested too deeply") from None


def _sentence(tree: Any, line: int, has_labels: bool) -> Sentence:
    leaves: list[tuple[str, str]] = []  # each word, and the label of a bracket around it alone
    spans: set[tuple[int, int]] = set()  # so a bracket around another alone does not count

    def visit(node: Any) -> None:
        first = len(leaves)
        if not len(node) and tree.leaves():  # a parser writes (()) where it fails
            raise Malformed(line, f"a bracket has no word in it ({_HOW_TO_WRITE_BRACKETS})")
        for child in () if node.label().upper() == _TRACE else node:
            if isinstance(child, str):
                leaves.append((child, node.label() if len(node) == 1 else ""))
            else:
                visit(child)
        spans.add((first, len(leaves)))

    visit(tree)
    if len(leaves) > MAX_SENTENCE_WORDS:
        raise Malformed(line, f"the sentence has over {MAX_SENTENCE_WORDS:,} words")
    shared = [0] * len(leaves)
    for first, end in spans:
        for index in range(first + 1, end):
            shared[index] += 1

    has_tags = has_labels and all(label for _, label in leaves)
    words, start = [], 0
    for (leaf, label), count in zip(leaves, shared, strict=True):
        form = _ESCAPE.sub(lambda match: _ESCAPED[match[0].upper()], leaf)
        fine_tag = _FUNCTION_TAGS.sub("", label) if has_tags else ""
        tag, end = universal_tag(fine_tag.upper()), start + len(form)
        words.append(Word(form, start, end, tag=tag, fine_tag=fine_tag, shared_brackets=count))
        start = end + 1
    return Sentence(" ".join(word.form for word in words), tuple(words))


def format_brackets(words: Sequence[Word]) -> str:
    """The words' tree, without labels.

    >>> format_brackets(read_trees("((the dog) (ran off) .)", 1, False)[0].words)
    '((the dog) (ran off) .)'
    """
    depths = [*(word.shared_brackets for word in words), 0]
    leaves = (
        "(" * (after - before)
        + "_".join(word.form.replace("(", "-LRB-").replace(")", "-RRB-").split())
        + ")" * (before - after)
        for word, (before, after) in zip(words, itertools.pairwise(depths), strict=True)
    )
    return " ".join(leaves) if len(words) > 1 else f"({next(leaves)})"
