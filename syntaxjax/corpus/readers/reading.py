"""What was read from a user's text, to log and to store with a result."""

import collections
import dataclasses
import logging
import textwrap
from collections.abc import Iterable

from syntaxjax.corpus import scripts
from syntaxjax.corpus.sentence import KNOWN_TAGS, NO_HEAD, ROOT, Sentence, Word
from syntaxjax.errors import UserError, abridged

#: Real treebanks have a few flat trees too: names, addresses and lists.
_MOST_PLACEHOLDER_SHARE = 0.1
#: Web text has a few lines of nothing but underscores.
_MOST_BLANK_SHARE = 0.02
#: English corpora quote a few lines of Chinese, which leave their words what they are.
_LEAST_UNSPACED_SHARE = 0.01

#: The format, the fields `used` and `unused`, `unknown_tags`, counts, and the `first` item.
TextSummary = dict[str, str | int | list[str]]


class Malformed(Exception):
    """A sentence of a treebank, which `--skip_bad` would skip."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def refuse_sentence(message: str) -> None:
    raise UserError(f"{message}. Mend it, or skip such sentences with --skip_bad.") from None


@dataclasses.dataclass
class ReadStatistics:
    """Counts of passages: lines of raw text, or a treebank's sentences."""

    formats: list[str] = dataclasses.field(default_factory=list)
    used: list[str] = dataclasses.field(default_factory=list)
    unused: list[str] = dataclasses.field(default_factory=list)
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    unknown_tags: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    first: str = ""
    first_decomposed: str = ""
    #: The counts of each source.
    sources: dict[str, collections.Counter[str]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(collections.Counter)
    )

    def add_format(self, name: str) -> None:
        if name not in self.formats:
            self.formats.append(name)

    def add_fields(self, used: Iterable[str], unused: Iterable[str] = ()) -> None:
        self.used += [name for name in used if name not in self.used]
        self.unused += [name for name in unused if name not in self.unused]

    def merge(self, later: "ReadStatistics") -> None:
        """Adds what was read after this."""
        for name in later.formats:
            self.add_format(name)
        self.add_fields(later.used, later.unused)
        self.counts.update(later.counts)
        self.unknown_tags.update(later.unknown_tags)
        self.first = self.first or later.first
        self.first_decomposed = self.first_decomposed or later.first_decomposed
        for source, counts in later.sources.items():
            self.sources[source].update(counts)

    def add_sentence(self, source: str, sentence: Sentence) -> None:
        self.first = self.first or _shown(sentence)
        counts = {"passages": 1, "characters": len(sentence.text)}
        if scripts.is_decomposed(sentence.text):
            counts["decomposed_passages"] = 1
            counts["decomposed_raw_passages"] = int(not sentence.words)
            self.first_decomposed = self.first_decomposed or sentence.text
        if scripts.is_unspaced(sentence.text):
            counts["unspaced_passages"] = 1
            counts["unspaced_raw_passages"] = int(not sentence.words)
        if sentence.words:
            counts |= _word_counts(sentence)
            for word in sentence.words:
                if word.tag not in KNOWN_TAGS and word.tag:
                    self.unknown_tags[word.tag] += 1
        elif scripts.marker_length(sentence.text):
            counts["lines_with_markers"] = 1
        of_source = self.sources[source]
        for name, count in counts.items():
            self.counts[name] += count
            of_source[name] += count

    def is_unspaced(self, source: str) -> bool:
        """Whether more than a trace of the source is written without spaces."""
        counts = self.sources[source]
        return counts["unspaced_passages"] > _LEAST_UNSPACED_SHARE * counts["passages"]

    def record(self) -> TextSummary:
        """Plain values, with no path among them. A count of zero is left out."""
        counts = collections.Counter(passages=0, characters=0)  # these come first
        counts.update(self.counts)
        counts["placeholder_trees"] = sum(self._placeholders().values())
        del counts["unspaced_raw_passages"], counts["decomposed_raw_passages"]
        return {
            "format": ", ".join(self.formats),
            **{name: names for name, names in self._names().items() if names},
            **+counts,
            "first": self.first,
        }

    def report(self, log: logging.Logger) -> None:
        self._refuse_treebanks_without_text()
        record, names = self.record(), self._names()
        parts = [f"{key.replace('_', ' ')} {n:,}" for key, n in record.items() if type(n) is int]
        fields = [f"{key}: {abridged(names[key])}" for key in ("used", "unused") if names[key]]
        name = f"{record['format']} ({'; '.join(fields)})" if fields else record["format"]
        if self.first:
            log.info("Read %s: %s. The first: %r", name, ", ".join(parts), self.first)
        if self.unknown_tags:
            log.warning(
                "%d words have tags that are neither UD's nor the Penn Treebank's, and count as "
                "X: %s. Convert the tags to UD's.",
                self.unknown_tags.total(),
                abridged(names["unknown_tags"], 20),
            )
        if placeholders := self._placeholders():
            log.warning(
                "%d trees in %s look like placeholders: they are flat or a chain, with one "
                "relation. Results on them say nothing about syntax. Parse the text first.",
                sum(placeholders.values()),
                abridged(list(placeholders)),
            )
        if blank := self.counts["sentences_without_text"]:
            log.info("%d sentences have nothing but underscores for words.", blank)

    def _refuse_treebanks_without_text(self) -> None:
        """Some are published so, for the sake of their text's licence."""
        for name, counts in self.sources.items():
            if counts["sentences_without_text"] > max(1, _MOST_BLANK_SHARE * counts["passages"]):
                raise UserError(
                    f"{counts['sentences_without_text']} sentences in {name} have underscores in "
                    "place of their words. Merge the text into the treebank, as its README "
                    "explains, or remove them."
                )

    def warn_of_unknown_words(self, log: logging.Logger) -> None:
        """For raw text that no parser will split."""
        unspaced = [name for name in self.sources if self.is_unspaced(name)]
        if raw := [name for name in unspaced if self.sources[name]["unspaced_raw_passages"]]:
            log.warning(
                "There are no spaces between the words of %s, so each character counts as a word, "
                "also in word budgets and within_word_l2r. For real words use CoNLL-U, or "
                "`prepare --parser` with a parser that `syntaxjax parser` trained.",
                abridged(raw),
            )

    def _names(self) -> dict[str, list[str]]:
        return {
            "used": list(self.used),
            "unused": [field for field in self.unused if field not in self.used],
            "unknown_tags": [tag for tag, _ in self.unknown_tags.most_common()],
        }

    def _placeholders(self) -> dict[str, int]:
        return {
            name: counts["placeholder_trees"]
            for name, counts in self.sources.items()
            if counts["placeholder_trees"] > _MOST_PLACEHOLDER_SHARE * counts["trees"]
        }


def _word_counts(sentence: Sentence) -> dict[str, int]:
    words = sentence.words
    is_blanked = not any(word.form.strip("_") for word in words)
    # A rule drawn with underscores is tagged as punctuation or a symbol.
    is_rule = is_blanked and all(word.tag in ("PUNCT", "SYM") for word in words)
    return {
        "annotated_words": len(words),
        "trees": int(sentence.has_tree),
        "constituency_trees": int(sentence.has_brackets),
        "placeholder_trees": int(is_placeholder_tree(sentence)),
        "sentences_without_text": int(is_blanked and not is_rule),
    }


def is_placeholder_tree(sentence: Sentence) -> bool:
    """Whether the heads follow from the words' positions alone, under a single relation."""
    count = len(sentence.words)
    relations = {word.relation for word in sentence.words if word.head != ROOT} - {"punct"}
    if count < 3 or len(relations) > 1:
        return False
    return [word.head for word in sentence.words] in (
        [ROOT] * count,
        [ROOT] + [1] * (count - 1),
        [count] * (count - 1) + [ROOT],
        list(range(count)),
        [*range(2, count + 1), ROOT],
    )


def _shown(sentence: Sentence) -> str:
    """The text, and its first words as form/TAG/relation/head."""

    def annotated(word: Word) -> str:
        head = "" if word.head == NO_HEAD else str(word.head)
        return "/".join(filter(None, (word.form, word.tag, word.relation, head)))

    text = sentence.text.strip()
    text = text if len(text) <= 60 else text[:57] + "..."
    words = textwrap.shorten(" ".join(map(annotated, sentence.words)), 80, placeholder=" ...")
    return f"{text} ({words})" if words else text
