"""Tags, lemmas, features, trees and sentence boundaries from spaCy."""

import functools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple, NotRequired, TypedDict

from syntaxjax.corpus.parsing import segmenter
from syntaxjax.corpus.scripts import Span, composed, marker_length
from syntaxjax.corpus.sentence import NO_HEAD, ROOT, Sentence, Word
from syntaxjax.errors import UserError

log = logging.getLogger(__name__)

#: In the metadata of a pipeline that we trained.
TRAINING_WORDS: Final = "training_words"
_PASSAGES_PER_BATCH = 32
_MOST_CHARACTERS_PER_WORD = 5  # on average, in a script without spaces


class ParserRecord(TypedDict):
    name: str
    version: str
    relations: NotRequired[list[str]]  # a finished dataset does not keep them
    training_words: NotRequired[int]


@functools.lru_cache(maxsize=1)
def load_pipeline(name: str) -> Any:
    import spacy

    try:
        pipeline = spacy.load(name, exclude=["ner"])
    except OSError:
        if Path(name).name != name or Path(name).exists():
            raise UserError(f"{name} is not a spaCy pipeline's folder (with config.cfg).") from None
        raise UserError(
            f"The spaCy pipeline {name} is not installed. Run: python -m spacy download {name}"
        ) from None
    if not {"tagger", "morphologizer", "parser"} & set(pipeline.pipe_factories.values()):
        raise UserError(f"The spaCy pipeline {name} has no tagger and no parser. Name another.")
    if (Path(name) / segmenter.FILE).is_file():
        split_with(pipeline, segmenter.load_segmenter(Path(name)))
    return pipeline


def split_with(pipeline: Any, learned: segmenter.Segmenter) -> None:
    """Puts a learned segmenter in the place of spaCy's rules."""
    from spacy.tokens import Doc

    def make_document(text: str) -> Doc:
        spans = learned.split(text)
        spaces = [text[end : end + 1] == " " for _, end in spans]
        return Doc(pipeline.vocab, [text[start:end] for start, end in spans], spaces)

    pipeline.tokenizer = make_document


def describe_pipeline(name: str) -> ParserRecord:
    pipeline = load_pipeline(name)
    record: ParserRecord = {
        "name": f"{pipeline.lang}_{pipeline.meta['name']}",
        "version": pipeline.meta["version"],
        "relations": sorted(pipeline.pipe_labels.get("parser", [])),
    }
    if TRAINING_WORDS in pipeline.meta:
        record[TRAINING_WORDS] = pipeline.meta[TRAINING_WORDS]
    return record


def split_words(name: str, text: str) -> list[Span]:
    """The words that the pipeline finds in a text."""
    plain, offsets = composed(text)
    pipeline = load_pipeline(name)
    with pipeline.memory_zone():
        tokens = pipeline.make_doc(plain)
        return [(offsets[token.idx], offsets[token.idx + len(token)]) for token in tokens]


def warn_unless_it_finds_words(name: str, unspaced_texts: Sequence[str]) -> None:
    """spaCy's rules split Chinese into characters, or leave it whole."""
    lengths = [end - start for text in unspaced_texts for start, end in split_words(name, text)]
    if max(lengths) == 1 or sum(lengths) > _MOST_CHARACTERS_PER_WORD * len(lengths):
        log.warning(
            "The text has no spaces between its words, and the parser %s makes a word of %s. "
            "Train one on a treebank of this language with `syntaxjax parser`.",
            name,
            "every character" if max(lengths) == 1 else "whole phrases",
        )


def annotate(name: str, passages: Sequence[Sentence]) -> list[list[Sentence]]:
    """Each raw passage as annotated sentences. One with gold annotation passes unchanged."""
    pipeline = load_pipeline(name)
    annotated = [[passage] for passage in passages]
    raw = {
        index: line
        for index, passage in enumerate(passages)
        if not passage.words and (line := _parser_input(passage.text)).text
    }
    with pipeline.memory_zone():  # or spaCy keeps every word form that it has met
        texts = (line.text for line in raw.values())
        documents = list(pipeline.pipe(texts, batch_size=_PASSAGES_PER_BATCH))
        for (index, line), document in zip(raw.items(), documents, strict=True):
            annotated[index] = list(_sentences(document, passages[index], line))
    return annotated


class _ParserInput(NamedTuple):
    """What the parser sees of a line: no marker, and composed characters."""

    text: str
    offsets: list[int]  # in the line, for each offset in `text`
    marker: str


def _parser_input(line: str) -> _ParserInput:
    marker = line[: marker_length(line)]
    rest = line[len(marker) :].lstrip()
    text, offsets = composed(rest)
    return _ParserInput(text, [len(line) - len(rest) + offset for offset in offsets], marker)


def _sentences(document: Any, passage: Sentence, line: _ParserInput) -> Iterator[Sentence]:
    parsed = document.has_annotation("DEP")
    begin = 0  # a sentence keeps the space before it, which byte-level tokenizers see
    for span in document.sents if document.has_annotation("SENT_START") else [document[:]]:
        words = []
        if line.marker and begin == 0:  # a word with no tag and no head owns its pieces
            words.append(Word(line.marker, 0, len(line.marker)))
        first_position = len(words) + 1
        for token in span:
            start, end = line.offsets[token.idx], line.offsets[token.idx + len(token)]
            head = ROOT if token.head.i == token.i else token.head.i - span.start + first_position
            words.append(
                Word(
                    form=passage.text[start:end],
                    start=start - begin,
                    end=end - begin,
                    lemma=token.lemma_,
                    tag=token.pos_,
                    head=head if parsed else NO_HEAD,
                    relation="root" if token.dep_ == "ROOT" else token.dep_,
                    fine_tag=token.tag_,
                    features=str(token.morph),
                )
            )
        end = line.offsets[span.end_char]
        yield Sentence(passage.text[begin:end], tuple(words), passage.starts_document and not begin)
        begin = end
