"""Text that nothing has annotated: its words and characters, and what in it is not language."""

import re
import unicodedata
from collections.abc import Sequence

from syntaxjax.corpus.sentence import NO_HEAD, ROOT, Word

Span = tuple[int, int]

#: Thai and Lao, Tibetan, Burmese, Khmer, Japanese kana, and Chinese characters.
UNSPACED_CHARACTER = re.compile(
    "[\u0e00-\u0eff\u0f00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005\u3041-\u30ff\uff66-\uff9f"
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af]"
)
_SPACE_INSIDE_SCRIPT = re.compile(f"{UNSPACED_CHARACTER.pattern} {UNSPACED_CHARACTER.pattern}")
_MOST_CHARACTERS_PER_WORD = 4  # on average, in text that someone has split with spaces
_TITLE = re.compile(r"(= )+.*( =)+|==.*==")
_NOTE = re.compile(r"\[[^][]*\]|%[a-z]{3,5}: .*")  # [picks up spoon], and CHAT's %act: tiers
_SPEAKER = re.compile(r"(\*[A-Za-z0-9_-]{1,7}|[A-Z]):(?= |$)")  # CHILDES's *MOT:, Switchboard's A:


def is_unspaced(text: str) -> bool:
    """Whether the text is mainly in a script that puts no spaces between its words.

    >>> [is_unspaced(t) for t in ("小猫喜欢鱼。", "小猫 喜欢 鱼 。", "The word 小猫 means kitten.")]
    [True, False, False]
    """
    if text.isascii():
        return False
    characters, runs = len(UNSPACED_CHARACTER.findall(text)), text.split()
    is_short = characters <= _MOST_CHARACTERS_PER_WORD * len(runs)
    if is_short and _SPACE_INSIDE_SCRIPT.search(text):
        return False
    return characters > max(1, sum(not UNSPACED_CHARACTER.search(run) for run in runs))


def is_latin(character: str) -> bool:
    is_before_greek = character < "\u0370"  # where Unicode has Latin and the signs used with it
    return is_before_greek or unicodedata.name(character, "").startswith("LATIN")


def continues_character(code_point: str) -> bool:
    """Whether it is an accent, or the vowel or last consonant of a decomposed Korean syllable."""
    return unicodedata.category(code_point).startswith("M") or "\u1160" <= code_point <= "\u11ff"


def character_spans(text: str) -> list[Span]:
    """The characters as a reader sees them: each letter together with its accents."""
    starts = [at for at, point in enumerate(text) if at == 0 or not continues_character(point)]
    return list(zip(starts, [*starts[1:], len(text)], strict=False))


def is_decomposed(text: str) -> bool:
    return not unicodedata.is_normalized("NFC", text)


def composed(text: str) -> tuple[str, list[int]]:
    """The text in NFC, and for each offset in that, its end included, the offset in `text`."""
    if not is_decomposed(text):
        return text, list(range(len(text) + 1))
    characters, offsets = [], []
    for start, end in character_spans(text):
        characters.append(unicodedata.normalize("NFC", text[start:end]))
        offsets += [min(start + step, end) for step in range(len(characters[-1]))]
    return "".join(characters), [*offsets, len(text)]


def spaced_words(text: str) -> list[Span]:
    return [match.span() for match in re.finditer(r"\S+", text)]


def guessed_words(text: str) -> list[Span]:
    """The words between spaces. In a script without spaces, each character counts as one.

    >>> guessed_words("我用Linux。")
    [(0, 1), (1, 2), (2, 7), (7, 8)]
    """
    if not is_unspaced(text):
        return spaced_words(text)
    words: list[Span] = []
    word_is_open = False
    for start, end in character_spans(text):
        may_join = text[start].isalnum() and not UNSPACED_CHARACTER.match(text[start])
        if word_is_open and may_join:
            words[-1] = (words[-1][0], end)
        elif not text[start].isspace():
            words.append((start, end))
        word_is_open = may_join
    return words


def is_title(line: str) -> bool:
    return bool(_TITLE.fullmatch(line))


def marker_length(line: str) -> int:
    """How many characters at the start of a line are a marker.

    >>> [marker_length(line) for line in ("*MOT: look!", "A: Yes.", "[laughs]", "Look: a cat.")]
    [5, 2, 8, 0]
    """
    speaker = _SPEAKER.match(line)
    start = speaker.end() if speaker else 0
    rest = line[start:].lstrip()
    return len(line) if is_title(rest) or _NOTE.fullmatch(rest) else start


def without_speaker(words: Sequence[Word]) -> Sequence[Word]:
    """A parsed sentence's tree, less the speaker's label that may stand before it."""
    if not words or words[0].head != NO_HEAD or not _SPEAKER.fullmatch(words[0].form):
        return words
    return [word._replace(head=word.head - 1) if word.head > ROOT else word for word in words[1:]]
