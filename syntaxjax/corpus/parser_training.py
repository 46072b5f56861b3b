"""Training a spaCy tagger, lemmatiser and parser on a treebank."""

import collections
import itertools
import logging
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from syntaxjax.corpus import files
from syntaxjax.corpus.annotation import TRAINING_WORDS
from syntaxjax.corpus.readers import TREEBANK_EXTENSIONS, PassageReader
from syntaxjax.corpus.sentence import NO_HEAD, ROOT, Sentence, Word
from syntaxjax.errors import UserError, require_positive
from syntaxjax.storage import PathLike, local_path, require_empty

log = logging.getLogger(__name__)

_SENTENCES_PER_DOCUMENT = 10  # several, so that the parser learns where sentences end
_DEV_SHARE = 0.05
_UPDATES_BETWEEN_SCORES = 400

Tree = Sequence[Word]


def train_parser(
    data: files.Paths,
    out: PathLike,
    *,
    dev: files.Paths | None = None,
    test: files.Paths | None = None,
    language: str = "en",
    epochs: int = 10,
    seed: int = 0,
    encoding: str = "utf-8",
    skip_bad: bool = False,
) -> dict[str, Any]:
    """Writes to `out` the pipeline that scores best on `dev`, for `prepare(parser=out)`.

    Without `dev`, the last 5% of `data` is held out. The scores are with gold tokens and sentence
    boundaries, over all words, punctuation included, and with whole relation labels.
    """
    import spacy

    require_positive(epochs=epochs)
    folder = local_path(out)
    require_empty(folder)
    try:
        vocabulary = spacy.blank(language.lower()).vocab
    except ImportError as error:
        raise UserError(f"spaCy cannot split {language!r}; xx fits most: {error}") from None
    reader = PassageReader(encoding, skip_bad=skip_bad)
    named = {"train": data, "dev": dev, "test": test}
    parts = {part: _read(paths, reader) for part, paths in named.items() if paths}
    reader.report()
    if not dev:
        cut = int(len(parts["train"]) * (1 - _DEV_SHARE))
        if not cut:
            raise UserError("One sentence is too few to train on and hold out.")
        parts["train"], parts["dev"] = parts["train"][:cut], parts["train"][cut:]

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".parser") as scratch:
        pipeline = _fit(vocabulary, parts, epochs, seed, Path(scratch))
        scores = {part: _score(pipeline, parts[part]) for part in parts if part != "train"}
        pipeline.meta["name"] = folder.name
        # Held-out words count too: they chose the weights.
        words = sum(len(tree) for part in ("train", "dev") for tree in parts[part])
        pipeline.meta[TRAINING_WORDS] = words
        pipeline.to_disk(Path(scratch) / "chosen")
        (Path(scratch) / "chosen").replace(folder)
    summary = {"parser": str(folder), "training_sentences": len(parts["train"]), "words": words}
    return summary | dict(reader.counts) | {"scores": scores}


def _read(paths: files.Paths, reader: PassageReader) -> list[Tree]:
    trees: list[Tree] = []
    for path in files.find_files(paths, TREEBANK_EXTENSIONS):
        if files.extension(path) not in TREEBANK_EXTENSIONS:
            raise UserError(f"{path} is not CoNLL-U. A treebank's name ends in .conllu.")
        for sentence in reader.read(str(path)):
            if any(word.head == NO_HEAD or not word.relation for word in sentence.words):
                reader.counts["sentences_without_tree"] += 1
                continue
            trees.append(written_tokens(sentence))
            reader.counts["words_merged"] += len(sentence.words) - len(trees[-1])
    if not trees:
        raise UserError(f"There are no trees in {files.abridged(files.as_list(paths))}.")
    return trees


def written_tokens(sentence: Sentence) -> list[Word]:
    """The tree over tokens that raw text has: French "du" is one, annotated as its highest word."""
    words = sentence.words

    def depth(word: Word) -> int:
        steps = 0
        while word.head != ROOT:
            word, steps = words[word.head - 1], steps + 1
        return steps

    token_of = [ROOT, *itertools.accumulate(int(word.start < word.end) for word in words)]
    groups = collections.defaultdict(list)
    for position, word in enumerate(words, 1):
        groups[token_of[position]].append(word)
    tokens = []
    for group in groups.values():
        start, end = group[0].start, group[0].end
        top = min(group, key=depth) if len(group) > 1 else group[0]
        form = sentence.text[start:end]
        tokens.append(top._replace(form=form, start=start, end=end, head=token_of[top.head]))
    return tokens


def _document(vocabulary: Any, tree: Tree, annotated: bool) -> Any:
    from spacy.tokens import Doc

    spaces = [*(word.end < after.start for word, after in itertools.pairwise(tree)), True]
    columns: dict[str, Any] = {"sent_starts": [True, *[False] * (len(tree) - 1)]}
    if annotated:
        columns = {
            "heads": [word.head - 1 if word.head else i for i, word in enumerate(tree)],
            "deps": [word.relation if word.head else "ROOT" for word in tree],
            "lemmas": [word.lemma for word in tree],
            "pos": [word.tag for word in tree],
        }
    try:
        return Doc(vocabulary, [word.form for word in tree], spaces, **columns)
    except ValueError as error:
        raise UserError(
            f"spaCy refuses the sentence that starts {tree[0].form!r}: {error}"
        ) from None


def _fit(
    vocabulary: Any, parts: dict[str, list[Tree]], epochs: int, seed: int, scratch: Path
) -> Any:
    import spacy
    from spacy.cli.init_config import init_config
    from spacy.tokens import Doc, DocBin
    from spacy.training.initialize import init_nlp
    from spacy.training.loop import train

    words = [word for tree in parts["train"] for word in tree]
    components = ["morphologizer"] * any(word.tag for word in words) + ["parser"]
    if any(word.lemma for word in words):
        components.append("trainable_lemmatizer")
    else:
        log.warning("The treebank has no lemmas, so the parser will give none. STEP needs them.")
    config = init_config(lang=vocabulary.lang, pipeline=components, optimize="efficiency")
    for part in ("train", "dev"):
        sentences = [_document(vocabulary, tree, annotated=True) for tree in parts[part]]
        starts = range(0, len(sentences), _SENTENCES_PER_DOCUMENT)
        joined = (Doc.from_docs(sentences[at : at + _SENTENCES_PER_DOCUMENT]) for at in starts)
        config["paths"][part] = str(scratch / f"{part}.spacy")
        DocBin(docs=joined).to_disk(config["paths"][part])
    config["system"]["seed"] = seed
    # spaCy keeps only steps that it has scored, and a small treebank's run has few.
    interval = min(_UPDATES_BETWEEN_SCORES, max(1, len(words) // 1000))
    config["training"] |= {"max_epochs": epochs, "max_steps": 0, "eval_frequency": interval}
    train(init_nlp(config), scratch, stdout=sys.stderr)
    return spacy.load(scratch / "model-best")


def _score(pipeline: Any, trees: Sequence[Tree]) -> dict[str, Any]:
    right: collections.Counter[str] = collections.Counter()
    known: collections.Counter[str] = collections.Counter()
    documents = pipeline.pipe(_document(pipeline.vocab, tree, annotated=False) for tree in trees)
    for tree, document in zip(trees, documents, strict=True):
        for word, token in zip(tree, document, strict=True):
            attached = word.head == (ROOT if token.head.i == token.i else token.head.i + 1)
            outcomes = {
                "uas": attached,
                "las": attached and (word.head == ROOT or token.dep_ == word.relation),
                "next_word_uas": word.head == token.i + 2,
                **({"tags": token.pos_ == word.tag} if word.tag else {}),
                **({"lemmas": token.lemma_ == word.lemma} if word.lemma else {}),
            }
            known.update(outcomes.keys())
            right.update(name for name, correct in outcomes.items() if correct)
    return {"words": known["uas"]} | {name: right[name] / known[name] for name in known}
