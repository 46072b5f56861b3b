"""What a linguist writes around an example, and is no part of it: its number and its judgement."""

import re

from syntaxjax.errors import UserError

_NUMBER = re.compile(r"(\(\d{1,3}[a-z]?'?\)|\d{1,3}[a-z][.)]|\d{1,3}\)|\(?[a-h]\)) +")
# This can also be text, such as a German ordinal, but is then the same in both sentences.
_NUMBER_OR_TEXT = re.compile(r"(\d{1,3}|[a-h])\. +")
_MARK = re.compile(
    r"([*\u2217?#%\u2713]+|\([*\u2217?#%]+\)) *"
    r"(?=[^\W\d]|[\"'\u201c\u2018\u00ab\u201e\u00bf\u00a1])"
    r"|[*\u2217?]+(?=\d)"
)
_FINAL_STAR = re.compile(r"(?<=[.?!]) ?(\*|\(\*\))$")
_STAR = re.compile(r"[*\u2217]")


def without_marks(good: str, bad: str, place: str) -> tuple[str, str]:
    """The two sentences of a pair, bare.

    >>> without_marks("(1a) ?Who left?", "(1b) *Left who?", "line 2")
    ('Who left?', 'Left who?')
    """
    if good[:1].isupper() and bad[:1].isupper() and "*" not in bad:  # as in nearly all pairs
        return good, bad
    good, bad = (text.removeprefix(_start(_NUMBER, text)) for text in (good, bad))
    first, second = _start(_NUMBER_OR_TEXT, good), _start(_NUMBER_OR_TEXT, bad)
    if first and second and (first != second or _MARK.match(bad, len(second))):
        good, bad = good.removeprefix(first), bad.removeprefix(second)
    if "*" in bad and "*" not in good:
        bad = _FINAL_STAR.sub("", bad)

    good_mark, bad_mark = _start(_MARK, good), _start(_MARK, bad)
    if _STAR.search(good_mark) and not _STAR.search(bad_mark):
        raise UserError(
            f"{place}: the good sentence starts with *, which marks a bad one. Swap the two "
            "sentences or their columns, or give the other --order."
        )
    is_shared_text = good_mark == bad_mark and "?" not in good_mark  # as in "*sigh* He left."
    is_hashtag = good_mark == "#" and not bad_mark
    if is_shared_text or is_hashtag:
        return good, bad
    return good.removeprefix(good_mark), bad.removeprefix(bad_mark)


def _start(pattern: re.Pattern[str], text: str) -> str:
    return match[0] if (match := pattern.match(text)) else ""
