"""Finding the sentences that have a construction, and the constructions that we ship."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from syntaxjax.config.user_code import explained
from syntaxjax.corpus.datasets.columns import LABELS
from syntaxjax.corpus.datasets.dataset import Dataset, Part
from syntaxjax.corpus.sentence import ROOT, Sentence
from syntaxjax.errors import UserError, abridged, require_choice, suggestion
from syntaxjax.storage.paths import PathLike
from syntaxjax.storage.records import read_json

#: For spaCy's `DependencyMatcher`: a dictionary for each of its words.
Pattern: TypeAlias = list[dict[str, Any]]
FilterLike: TypeAlias = PathLike | Pattern | list[Pattern] | Callable[[Sentence], object]

#: By spaCy's name of a label, its column and what a message calls it.
_LABEL_COLUMNS = {
    "DEP": ("word_relation", "relation"),
    "POS": ("word_tag", "tag"),
    "TAG": ("word_fine_tag", "fine tag"),
    "MORPH": ("word_features", "feature"),
}
_EXAMPLE = '[{"RIGHT_ID": "word", "RIGHT_ATTRS": {"DEP": "expl"}}]'


class Filter(NamedTuple):
    """A sentence matches if any of the patterns does, or else if the predicate holds."""

    name: str
    patterns: Sequence[Pattern] = ()
    predicate: Callable[[Sentence], object] | None = None
    paradigms: Sequence[str] = ()  # those of BLiMP that test it; only a shipped filter has any


def _word(**attributes: str) -> dict[str, Any]:
    """The word of a pattern that has, of each attribute, one of the values between spaces."""
    values = {name: {"IN": listed.split()} for name, listed in attributes.items()}
    return {"RIGHT_ID": "word", "RIGHT_ATTRS": values}


def _related(operator: str, **attributes: str) -> dict[str, Any]:
    return _word(**attributes) | {"LEFT_ID": "word", "REL_OP": operator, "RIGHT_ID": operator}


# Each list of relations has UD's, and then ClearNLP's. `>++` is a child to the right of the word,
# `<++` is its parent to the right, and `$++` is a sibling to its right.
# Only UD sees a subject in the "dog" of "there is a dog", and in the "what" of "what you say is
# true". So ours precedes its predicate, and is no such pronoun.
_SUBJECT = [_word(DEP="nsubj nsubj:pass nsubj:outer nsubjpass"), _related("<++")]
_SUBJECT[0]["RIGHT_ATTRS"]["LOWER"] = {"NOT_IN": ["what", "whatever", "whoever"]}
_PASSIVE = "aux:pass nsubj:pass csubj:pass obl:agent auxpass nsubjpass csubjpass agent"
_REFLEXIVES = "myself yourself himself herself itself oneself ourselves yourselves themselves"
_SHIPPED = [
    Filter("passive", [[_word(DEP=_PASSIVE)]], paradigms=["passive_1", "passive_2"]),
    Filter(
        "subject_with_pp",
        [[*_SUBJECT, _related(">++", DEP="nmod prep")]],
        paradigms=["distractor_agreement_relational_noun"],
    ),
    Filter(
        "subject_with_relative",
        [[*_SUBJECT, _related(">++", DEP="acl:relcl relcl")]],
        paradigms=["distractor_agreement_relative_clause"],
    ),
    Filter(
        "demonstrative_adjective",
        [[_word(DEP="det", LOWER="this that these those"), _related("$++", DEP="amod")]],
        paradigms=[
            "determiner_noun_agreement_with_adjective_1",
            "determiner_noun_agreement_with_adj_2",
            "determiner_noun_agreement_with_adj_irregular_1",
            "determiner_noun_agreement_with_adj_irregular_2",
        ],
    ),
    Filter(
        "existential_there",
        [[_word(DEP="expl", LOWER="there")]],
        paradigms=[
            "existential_there_quantifiers_1",
            "existential_there_quantifiers_2",
            "existential_there_subject_raising",
            "existential_there_object_raising",
        ],
    ),
    Filter(
        "reflexive",
        [[_word(LOWER=_REFLEXIVES)]],
        paradigms=["anaphor_gender_agreement", "anaphor_number_agreement"],
    ),
]
FILTERS = {shipped.name: shipped for shipped in _SHIPPED}


def load_filter(given: FilterLike) -> Filter:
    """From a shipped name, one pattern or several, their JSON or its file, or a function."""
    if callable(given):
        return Filter(getattr(given, "__name__", type(given).__name__), predicate=given)
    name = "pattern"
    content: Any = given
    if isinstance(given, str) and given.lstrip().startswith(("[", "{")):
        try:
            content = json.loads(given)
        except (ValueError, RecursionError) as error:
            raise UserError(f"The pattern is not valid JSON: {error}.") from None
    elif isinstance(given, Path) or (isinstance(given, str) and given.lower().endswith(".json")):
        name, content = Path(given).name, read_json(Path(given).expanduser())
    elif isinstance(given, str):
        require_choice("The filter", given, FILTERS, "Or name a .json file with a pattern.")
        return FILTERS[given]
    patterns = [content] if _is_pattern(content) else content
    if not (isinstance(patterns, list) and patterns and all(map(_is_pattern, patterns))):
        raise UserError(
            f"A pattern must be a list of words for spaCy's DependencyMatcher: {_EXAMPLE}"
        )
    return Filter(name, json.loads(json.dumps(patterns, default=_listed)))  # a manifest holds them


def _listed(value: object) -> list[str]:
    if not isinstance(value, set | frozenset):
        raise UserError(f"A pattern holds text, numbers and lists, not a {type(value).__name__}.")
    return sorted(map(str, value))


def _is_pattern(content: object) -> bool:
    def is_word(word: object) -> bool:
        return isinstance(word, dict) and isinstance(word.get("RIGHT_ATTRS"), dict)

    return isinstance(content, list) and bool(content) and all(map(is_word, content))


def matcher_of(chosen: Filter, dataset: Dataset) -> Callable[[Part], np.ndarray]:
    """A function from some of the dataset's sentences to [sentences] whether each matches."""
    if not (predicate := chosen.predicate):
        return _PatternMatcher(chosen, dataset)

    def matches(block: Part) -> np.ndarray:
        with explained():
            return np.array([bool(predicate(block.corrected(n))) for n in range(len(block))])

    return matches


class _PatternMatcher:
    def __init__(self, chosen: Filter, dataset: Dataset) -> None:
        import spacy
        from spacy.matcher import DependencyMatcher

        self._manifest, self._patterns = dataset.manifest, chosen.patterns
        self._vocab = spacy.blank("en").vocab
        self._matcher = DependencyMatcher(self._vocab, validate=True)
        try:
            self._matcher.add("filter", list(chosen.patterns))
        except Exception as error:  # spaCy, pydantic and `re` each have errors of their own
            cause = " ".join(str(error).split())[:300]
            raise UserError(f"spaCy's DependencyMatcher refuses the pattern: {cause}") from None
        self._attributes = {name for pattern in self._patterns for name, _ in _conditions(pattern)}
        self._require_annotation(chosen, dataset)
        if not chosen.paradigms:  # a shipped filter names the labels of both schemes
            self._require_labels(dataset)

    def _require_annotation(self, chosen: Filter, dataset: Dataset) -> None:
        subject, schemes = "The pattern", dataset.manifest["tree_schemes"]
        if unstored := [name for name in self._attributes if name.startswith(("ENT_", "_"))]:
            raise UserError(f"{subject} reads {min(unstored)}, which no dataset stores.")
        if "MORPH" in self._attributes:
            dataset.require_morphology("features", subject)
        if "TAG" in self._attributes:
            dataset.require_morphology("fine_tags", subject)
        reads_trees = "DEP" in self._attributes or max(map(len, self._patterns)) > 1
        counts = dataset.train.counts
        if not counts["sentences_with_trees" if reads_trees else "tagged_tokens"]:
            raise UserError(
                f"A pattern needs parsed text, and {dataset.path} has none. Prepare it from "
                "CoNLL-U, or with `--parser en_core_web_sm`."
            )
        if chosen.paradigms and reads_trees and "other" in schemes:
            raise UserError(
                f"The filter {chosen.name} knows the relations of UD and of ClearNLP, and "
                f"{dataset.path} has others. Write a pattern with its own."
            )

    def _require_labels(self, dataset: Dataset) -> None:
        for pattern in self._patterns:
            for attribute, condition in _conditions(pattern):
                if attribute not in _LABEL_COLUMNS:
                    continue
                column, kind = _LABEL_COLUMNS[attribute]
                known, named = dataset.manifest[LABELS[column]][1:], _named_labels(condition)
                if attribute == "MORPH":
                    known, named = _single_features(known), _single_features(named)
                if lacking := [label for label in named if label not in known]:
                    hint = suggestion(lacking[0].lower(), known) or suggestion(lacking[0], known)
                    raise UserError(
                        f"The pattern names the {kind} {lacking[0]!r}, which {dataset.path} "
                        f"lacks.{hint or f' It has: {abridged(sorted(known), 60)}.'}"
                    )

    def __call__(self, block: Part) -> np.ndarray:
        may_match = np.any([self._may_match(pattern, block) for pattern in self._patterns], axis=0)
        candidates, matched = np.flatnonzero(may_match), np.zeros(len(block), bool)
        if len(candidates):
            sentence_of_word = candidates.repeat(block.columns["sentence_words"][candidates])
            with self._vocab.memory_zone():  # or spaCy keeps every word form that it has met
                found = self._matcher(self._document([block[n] for n in candidates.tolist()]))
            matched[sentence_of_word[[words[0] for _, words in found]]] = True
        return matched

    def _may_match(self, pattern: Pattern, block: Part) -> np.ndarray:
        """[sentences]: False where a label or a word that it needs is absent, to spare spaCy."""
        possible = block.columns["sentence_words"] > 0
        forms = []
        for attribute, condition in _conditions(pattern):
            needed = condition.get("IN") if isinstance(condition, Mapping) else [condition]
            if attribute in ("DEP", "POS", "TAG") and needed:
                column = _LABEL_COLUMNS[attribute][0]
                is_needed = np.isin(self._manifest[LABELS[column]], needed)
                so_far = np.append(0, np.cumsum(is_needed[block.columns[column]]))
                possible &= np.diff(so_far[block.word_bounds]) > 0
            elif attribute == "LOWER" and needed:
                forms.append(set(needed))
        for index in np.flatnonzero(possible).tolist() if forms else ():
            present = set(map(str.lower, block.strings(index)[1]))
            possible[index] = all(present & needed for needed in forms)
        return possible

    def _document(self, sentences: Sequence[Sentence]) -> Any:
        """One for them all. A match never reaches from one tree into another."""
        from spacy.parts_of_speech import IDS
        from spacy.tokens import Doc

        words = [word for sentence in sentences for word in sentence.words]
        heads, spaces = list[int](), list[bool]()
        for text, its_words, _ in sentences:
            first = len(heads)
            heads += [
                first + word.head - 1 if word.head > ROOT else at
                for at, word in enumerate(its_words, first)
            ]
            spaces += [text[word.end : word.end + 1].isspace() for word in its_words]
        # spaCy refuses a document in which no word has a label that the pattern reads. So a word
        # without one gets `_`, or the part of speech EOL.
        labels: dict[str, Any] = {"deps": [word.relation or "_" for word in words]}
        if "POS" in self._attributes:
            labels["pos"] = [word.tag if IDS.get(word.tag) else "EOL" for word in words]
        if "TAG" in self._attributes:
            labels["tags"] = [word.fine_tag or "_" for word in words]
        if "MORPH" in self._attributes:
            labels["morphs"] = [word.features or "_" for word in words]
        if "LEMMA" in self._attributes:
            labels["lemmas"] = [word.lemma or "_" for word in words]
        forms = [word.form or "_" for word in words]
        return Doc(self._vocab, forms, spaces, heads=heads, **labels)


def _conditions(pattern: Pattern) -> Iterator[tuple[str, Any]]:
    """Each attribute that one of its words must have, with the condition on its value."""
    for word in pattern:
        for name, condition in word["RIGHT_ATTRS"].items():
            if isinstance(condition, Mapping):
                condition = {operator.upper(): value for operator, value in condition.items()}
            yield name.upper(), condition


def _named_labels(condition: Any) -> list[str]:
    if not isinstance(condition, Mapping):
        return [condition]
    operators = ("IN", "NOT_IN", "IS_SUBSET", "IS_SUPERSET", "INTERSECTS")
    return [label for operator in operators for label in condition.get(operator, ())]


def _single_features(labels: Sequence[str]) -> list[str]:
    return sorted({feature for label in labels for feature in label.split("|") if feature})
