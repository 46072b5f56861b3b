"""Training a spaCy tagger, lemmatiser and parser on a treebank."""

import collections
import itertools
import logging
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from syntaxjax.corpus import scripts
from syntaxjax.corpus.overlap import find_leaks
from syntaxjax.corpus.parsing.annotation import TRAINING_WORDS, split_with
from syntaxjax.corpus.parsing.segmenter import Segmenter, train_segmenter
from syntaxjax.corpus.readers import files
from syntaxjax.corpus.readers.passages import PassageReader, find_treebanks, is_treebank
from syntaxjax.corpus.sentence import KNOWN_TAGS, NO_HEAD, ROOT, Sentence, Word
from syntaxjax.errors import UserError, abridged, require_positive
from syntaxjax.storage.folders import claim, whole_or_nothing
from syntaxjax.storage.paths import PathLike, local_path

log = logging.getLogger(__name__)

_SENTENCES_PER_DOCUMENT = 10  # several, so that the parser learns where sentences end
_DEV_SHARE = 0.05
_UPDATES_BETWEEN_SCORES = 400
#: spaCy's errors for a component that has seen no label often enough to learn it.
_TOO_LITTLE_DATA = ("[E143]", "[E1031]")
#: spaCy's English and French rules reach 0.97 on UD's treebanks.
_LEAST_WORD_F1 = 0.9
_SAMPLED_SENTENCES = 2000
_ANY_LANGUAGE = "xx"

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

    `word_f1` scores how it splits raw text into words. The other scores are with gold tokens and
    sentence boundaries, over all words, punctuation included, and with whole relation labels.

    Args:
        data: Files, folders or globs of CoNLL-U to train on. Sentences of `dev` and `test` that
            also occur in them are left out of the scores, and counted.
        out: A new folder.
        dev: Trees to choose the best step on. Without them, the last 5% of `data` is held out.
        test: Trees to score at the end.
        language: spaCy's code for the rules that split text into words. If they do not find the
            treebank's words, as in Chinese or Hebrew, splitting is learned from the treebank.
        epochs: Passes over `data`.
        seed: Of the initial weights and the order of the sentences.
        encoding: Of the files.
        skip_bad: Whether to skip and count malformed sentences.
    """
    require_positive(epochs=epochs)
    folder = local_path(out)
    claim(folder)
    blank = _blank_pipeline(language)
    reader = PassageReader(encoding, skip_bad=skip_bad)
    named = {"train": data, "dev": dev, "test": test}
    by_file = {part: _read(paths, reader) for part, paths in named.items() if paths}
    reader.report()
    if "train" not in by_file:
        raise UserError("Name a treebank to train on with --data.")
    parts = _parts(by_file, reader.counts)
    too_few = UserError(
        f"{abridged(files.as_list(data))} has too few trees to train a parser on, beside the "
        f"held-out ones: {len(parts['train'])}. Name a treebank of some hundreds of sentences."
    )
    if len(parts["train"]) < _SENTENCES_PER_DOCUMENT:
        raise too_few
    scored = {part: trees for part, trees in parts.items() if part != "train"}
    if not parts["dev"]:
        log.info("All held-out trees repeat training trees, so the step is chosen on those.")
        parts["dev"] = parts["train"][-_SAMPLED_SENTENCES:]
        scored = {"train": parts["dev"], **{part: trees for part, trees in scored.items() if trees}}
    segmenter = _segmenter_if_needed(blank, parts["train"], seed)

    with whole_or_nothing(folder) as chosen:
        try:
            pipeline = _fit(blank.vocab, parts, epochs, seed, gold_words=bool(segmenter))
        except ValueError as error:
            if any(code in str(error) for code in _TOO_LITTLE_DATA):
                raise too_few from None
            raise
        pipeline.meta["name"] = folder.name
        # Held-out words count too: they chose the weights.
        words = sum(len(tree) for tree in parts["train"] + scored.get("dev", []))
        pipeline.meta[TRAINING_WORDS] = words
        pipeline.to_disk(chosen)
        if segmenter:
            segmenter.save(chosen)
            split_with(pipeline, segmenter)
        scores = {part: _score(pipeline, trees) for part, trees in scored.items()}
    if "dev" in scores and scores["dev"]["word_f1"] < _LEAST_WORD_F1:
        log.warning(
            "On held-out text the parser finds the treebank's words with an F1 of only %.2f, so "
            "its trees on raw text will be worse than its scores. Train on more sentences.",
            scores["dev"]["word_f1"],
        )
    summary = {"parser": str(folder), "training_sentences": len(parts["train"]), "words": words}
    summary["word_splitting"] = "learned" if segmenter else f"spaCy's rules ({blank.lang})"
    return summary | dict(reader.counts) | {"read": reader.reading.record(), "scores": scores}


def _parts(
    by_file: dict[str, list[list[Tree]]], counts: collections.Counter[str]
) -> dict[str, list[Tree]]:
    """The trees of `train`, and those of `dev` and any `test` that do not occur in `train`."""
    named = {part: trees for part, trees in by_file.items() if part != "train"}
    held_out_files = list(itertools.chain(*named.values()))
    training = [tree for trees in by_file["train"] if trees not in held_out_files for tree in trees]
    if copies := sum(trees in held_out_files for trees in by_file["train"]):
        log.info("Left out %d files of --data, as the same trees as in --dev or --test.", copies)
    parts = {part: list(itertools.chain(*trees)) for part, trees in named.items()}
    if "dev" not in parts:
        cut = int(len(training) * (1 - _DEV_SHARE))
        training, parts["dev"] = training[:cut], training[cut:]
    for part, trees in parts.items():
        leaks = find_leaks(_texts(trees), _texts(training))
        if part in named and len(leaks) == len(trees):
            raise UserError(
                f"No held-out trees would remain: all of --{part} also occurs in --data. If a file "
                "of --data was joined from it and others, name those others instead. Otherwise "
                f"name other trees with --{part}."
            )
        if leaks:
            log.info("Left out %d %s sentences, which also occur in training.", len(leaks), part)
            counts[f"{part}_sentences_left_out"] = len(leaks)
        parts[part] = [tree for index, tree in enumerate(trees) if index not in leaks]
    return {"train": training, **parts}


def _texts(trees: list[Tree]) -> Iterator[str]:
    return (_as_raw_text(tree)[0] for tree in trees)


def _read(paths: files.Paths, reader: PassageReader) -> list[list[Tree]]:
    """The trees of each file."""
    by_file = []
    for path in find_treebanks(paths):
        trees: list[Tree] = []
        if not is_treebank(path):
            files.refuse_markup(path, reader.encoding, expected="CoNLL-U")
            raise UserError(f"{path} is not CoNLL-U. A treebank's name ends in .conllu.")
        for sentence in reader.read(str(path)):
            if any(word.head == NO_HEAD or not word.relation for word in sentence.words):
                reader.counts["sentences_without_tree"] += 1
                continue
            tokens = written_tokens(sentence)
            trees.append([token._replace(tag=_spacy_tag(token.tag)) for token in tokens])
            reader.counts["words_merged"] += len(sentence.words) - len(tokens)
        by_file.append(trees)
    if not any(by_file):
        raise UserError(f"There are no trees in {abridged(files.as_list(paths))}.")
    return by_file


def _spacy_tag(tag: str) -> str:
    """spaCy takes only UD's tags."""
    if tag == "PRT":
        return "PART"
    return tag if tag in KNOWN_TAGS or not tag else "X"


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
    vocabulary: Any, parts: dict[str, list[Tree]], epochs: int, seed: int, gold_words: bool
) -> Any:
    import spacy
    from spacy.cli.init_config import init_config
    from spacy.tokens import Doc, DocBin
    from spacy.training.initialize import init_nlp
    from spacy.training.loop import train

    words = [word for tree in parts["train"] for word in tree]
    has_tags = len({word.tag for word in words} - {""}) > 1
    components = ["morphologizer", "parser"] if has_tags else ["parser"]
    if not has_tags:
        log.warning("The treebank has fewer than two known tags, so the parser will give none.")
    if any(word.lemma for word in words):
        components.append("trainable_lemmatizer")
    else:
        log.warning("The treebank has no lemmas, so the parser will give none. STEP needs them.")
    config = init_config(lang=vocabulary.lang, pipeline=components, optimize="efficiency")
    config["system"]["seed"] = seed
    # spaCy keeps only steps that it has scored, and a small treebank's run has few.
    interval = min(_UPDATES_BETWEEN_SCORES, max(1, len(words) // 1000))
    config["training"] |= {"max_epochs": epochs, "max_steps": 0, "eval_frequency": interval}
    with tempfile.TemporaryDirectory() as scratch:
        for part in ("train", "dev"):
            sentences = [_document(vocabulary, tree, annotated=True) for tree in parts[part]]
            starts = range(0, len(sentences), _SENTENCES_PER_DOCUMENT)
            joined = [Doc.from_docs(sentences[at : at + _SENTENCES_PER_DOCUMENT]) for at in starts]
            for document in joined:
                # spaCy trains on the words that its rules find, unless the spaces are unknown.
                document.has_unknown_spaces = gold_words
            config["paths"][part] = str(Path(scratch, f"{part}.spacy"))
            DocBin(docs=joined).to_disk(config["paths"][part])
        train(init_nlp(config), Path(scratch), stdout=sys.stderr)
        return spacy.load(Path(scratch, "model-best"))


def _score(pipeline: Any, trees: Sequence[Tree]) -> dict[str, float]:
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
    scores = {name: right[name] / known[name] for name in known}
    return {"words": known["uas"], **scores, "word_f1": _word_f1(pipeline.make_doc, trees)}


def written_tokens(sentence: Sentence) -> list[Word]:
    """The tree over tokens that raw text has: French "du" is one, annotated as its highest word."""
    words = sentence.words

    def depth(word: Word) -> int:
        steps = 0
        while word.head != ROOT:
            word, steps = words[word.head - 1], steps + 1
        return steps

    written_so_far = itertools.accumulate(int(word.start < word.end) for word in words)
    token_of = [ROOT, *(max(1, count) for count in written_so_far)]
    groups = collections.defaultdict(list)
    for position, word in enumerate(words, 1):
        groups[token_of[position]].append(word)
    tokens = []
    for group in groups.values():
        start, end = next((word.start, word.end) for word in group if word.start < word.end)
        top = min(group, key=depth) if len(group) > 1 else group[0]
        form = scripts.composed(sentence.text[start:end])[0]
        tokens.append(top._replace(form=form, start=start, end=end, head=token_of[top.head]))
    return tokens


def _blank_pipeline(language: str) -> Any:
    import spacy

    try:
        spacy.util.get_lang_class(language.lower())
    except ImportError:
        raise UserError(f"spaCy has no --language {language!r}; xx fits any.") from None
    try:
        return spacy.blank(language.lower())
    except ImportError:  # its rules for Japanese, Korean, Thai and Vietnamese need other packages
        return spacy.blank(_ANY_LANGUAGE)


def _segmenter_if_needed(blank: Any, trees: Sequence[Tree], seed: int) -> Segmenter | None:
    """None if the rules of the blank pipeline find the treebank's words."""
    sample = trees[:: max(1, len(trees) // _SAMPLED_SENTENCES)]
    agreement = _word_f1(blank.make_doc, sample)
    if agreement >= _LEAST_WORD_F1:
        return None
    log.info(
        "spaCy's rules (%s) find the treebank's words with an F1 of %.2f, so splitting text into "
        "words is learned from the treebank.",
        blank.lang,
        agreement,
    )
    return train_segmenter([_as_raw_text(tree) for tree in trees], seed)


def _word_f1(make_document: Callable[[str], Any], trees: Sequence[Tree]) -> float:
    right = total = 0
    for text, words in map(_as_raw_text, trees):
        tokens = {(token.idx, token.idx + len(token)) for token in make_document(text)}
        right += len(tokens.intersection(words))
        total += len(tokens) + len(words)
    return 2 * right / total


def _as_raw_text(tree: Tree) -> tuple[str, list[scripts.Span]]:
    """The text and its words. Chinese has no spaces, even if its treebank does not say so."""
    is_unspaced = scripts.is_unspaced("".join(word.form for word in tree))
    text, spans = "", []
    for index, word in enumerate(tree):
        if index and tree[index - 1].end < word.start:
            is_in_script = scripts.UNSPACED_CHARACTER.search(text[-1] + word.form[0])
            text += "" if is_unspaced and is_in_script else " "
        spans.append((len(text), len(text) + len(word.form)))
        text += word.form
    return text, spans
