"""Refusing files of markup, which would otherwise be trained on as prose."""

import re
from pathlib import Path
from typing import NamedTuple

from syntaxjax.corpus.readers import files
from syntaxjax.errors import UserError


class _Markup(NamedTuple):
    name: str
    extensions: str
    first_line: str  # a pattern
    remedy: str


_KEEP_THE_TEXT = "Save its sentences alone, one on each line"
_MARKUPS = (
    _Markup(
        "Penn Treebank brackets",
        ".mrg .ptb .psd .trees",
        r"[( ]*\((TOP|ROOT|VROOT|S|SQ|SBARQ|SINV|SENT|FRAG|NP|IP)(-\w+)*\s*(\(|$)",
        "Convert the trees to CoNLL-U",
    ),
    _Markup("a CHAT transcript", ".cha", r"@(UTF8|Begin)$", _KEEP_THE_TEXT),
    _Markup(
        "CoNLL-U",
        "",
        r"# *(newdoc|newpar|(sent_id|text|global\.columns) *=)|1(-\d)?(\t[^\t]+){7}",
        "End its name in .conllu",
    ),
    _Markup("JSON Lines", "", r'\{\s*"[^"]*"\s*:.*\}$', "End its name in .jsonl"),
    _Markup("XML or HTML", ".xml .html .htm", r"<\?xml |<!DOCTYPE |<html", _KEEP_THE_TEXT),
    _Markup("subtitles", ".srt .vtt", r"WEBVTT$", _KEEP_THE_TEXT),
    _Markup("tagged text, as word/TAG", ".pos", r"(\S+/[A-Z$.,:]+( +|$)){3,}$", _KEEP_THE_TEXT),
    _Markup(
        "one tagged word on each line",
        ".iob .bio",
        r"-DOCSTART-|\S+\s([A-Z$]+\s){1,2}[BI]-[A-Z]+(\s\S+)?$",
        _KEEP_THE_TEXT,
    ),
)


def refuse_markup(path: Path, encoding: str, expected: str = "plain text") -> None:
    """Knows a format by the file's extension, or by its first line."""
    lines = ((number, line.strip()) for number, line in files.read_lines(path, encoding))
    number, first = next(((number, line) for number, line in lines if line), (0, ""))
    for markup in _MARKUPS:
        if markup.name == expected:
            continue
        if files.extension(path) in markup.extensions.split():
            raise UserError(f"{path} holds {markup.name}, not {expected}. {markup.remedy}.")
        if re.match(markup.first_line, first):
            raise UserError(
                f"{path}, line {number}: this is {markup.name}, not {expected}. {markup.remedy}."
            )
