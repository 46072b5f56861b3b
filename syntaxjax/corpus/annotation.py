"""Tags, lemmas, trees and sentence boundaries from spaCy."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from syntaxjax.corpus.sentence import NO_HEAD, ROOT, Sentence, Word
from syntaxjax.errors import UserError

#: In the metadata of a pipeline that we trained.
TRAINING_WORDS = "training_words"
_PASSAGES_PER_BATCH = 32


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
    return pipeline


def describe_pipeline(name: str) -> dict[str, Any]:
    pipeline = load_pipeline(name)
    return {
        "name": f"{pipeline.lang}_{pipeline.meta['name']}",
        "version": pipeline.meta["version"],
        "relations": sorted(pipeline.pipe_labels.get("parser", [])),
        **{key: pipeline.meta[key] for key in pipeline.meta.keys() & {TRAINING_WORDS}},
    }


def annotate(name: str, passages: Sequence[Sentence]) -> list[Sentence]:
    """Raw passages split into annotated sentences. Those with gold annotation pass unchanged."""
    pipeline = load_pipeline(name)
    sentences: list[Sentence] = []
    with pipeline.memory_zone():  # or spaCy keeps every word form that it has met
        raw = (passage.text for passage in passages if not passage.words)
        documents = iter(list(pipeline.pipe(raw, batch_size=_PASSAGES_PER_BATCH)))
        for passage in passages:
            if passage.words:
                sentences.append(passage)
            else:
                sentences.extend(_sentences(next(documents), passage))
    return sentences


def _sentences(document: Any, passage: Sentence) -> Iterator[Sentence]:
    parsed = document.has_annotation("DEP")
    begin = 0  # a sentence keeps the space before it, which byte-level tokenizers see
    for span in document.sents if document.has_annotation("SENT_START") else [document[:]]:
        words = []
        for token in span:
            head = ROOT if token.head.i == token.i else token.head.i - span.start + 1
            words.append(
                Word(
                    form=token.text,
                    start=token.idx - begin,
                    end=token.idx + len(token) - begin,
                    lemma=token.lemma_,
                    tag=token.pos_,
                    head=head if parsed else NO_HEAD,
                    relation="root" if token.dep_ == "ROOT" else token.dep_,
                )
            )
        text = passage.text[begin : span.end_char]
        yield Sentence(text, tuple(words), passage.starts_document and begin == 0)
        begin = span.end_char
