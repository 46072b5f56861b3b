"""What BabyLM's corpus and its like have besides language: speakers, titles and stage directions.

They stay in the text that a model trains on, and get no tag and no place in a tree.
"""

import re
from collections.abc import Sequence

from syntaxjax.corpus.sentence import NO_HEAD, ROOT, Word

_TITLE = re.compile(r"(= )+.*( =)+|==.*==")
_NOTE = re.compile(r"\[[^][]*\]|%[a-z]{3,5}: .*")  # [picks up spoon], and CHAT's %act: tiers
_SPEAKER = re.compile(r"(\*[A-Za-z0-9_-]{1,7}|[A-Z]):(?= |$)")  # CHILDES's *MOT:, Switchboard's A:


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
