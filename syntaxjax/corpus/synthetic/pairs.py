"""Minimal pairs of the synthetic language: one word of a grammatical tree is replaced."""

from collections.abc import Callable, Collection, Iterator

from syntaxjax.corpus.synthetic.grammar import (
    DEMONSTRATIVES,
    DO,
    REFLEXIVES,
    Grammar,
    Node,
    realise,
)

#: A grammatical tree, one of its words, and the form that makes it ungrammatical.
Contrast = tuple[Node, Node, str]


def _agreement(grammar: Grammar, plural: bool, modifier: Node | None = None) -> Contrast:
    subject = grammar.simple_noun_phrase("nsubj", plural)
    subject.right += [modifier] if modifier else []
    verb = grammar.present_verb("transitive", subject, plural)
    verb.right.append(grammar.simple_noun_phrase("obj", grammar.chance(0.5), animate=False))
    return verb, verb, verb.lemma + "s" * plural


def _across_preposition(grammar: Grammar, plural: bool) -> Contrast:
    distractor = grammar.simple_noun_phrase("nmod", not plural)
    return _agreement(grammar, plural, grammar.prepositional("nmod", distractor))


def _across_relative(grammar: Grammar, plural: bool) -> Contrast:
    distractor = grammar.simple_noun_phrase("obj", not plural)
    return _agreement(grammar, plural, grammar.subject_relative(plural, distractor))


def _question(grammar: Grammar, plural: bool) -> Contrast:
    verb = grammar.question(grammar.simple_noun_phrase("nsubj", plural), plural)
    return verb, verb.child("aux"), DO[not plural]


def _determiner(grammar: Grammar, plural: bool) -> Contrast:
    verb, _, _ = _agreement(grammar, plural)
    forms = grammar.rng.choice(DEMONSTRATIVES)
    determiner = verb.child("nsubj").child("det")
    determiner.form = forms[plural]
    return verb, determiner, forms[not plural]


def _reflexive(grammar: Grammar, plural: bool) -> Contrast:
    verb, _, _ = _agreement(grammar, plural)
    verb.right = [Node(REFLEXIVES[plural], REFLEXIVES[plural], "PRON", "obj")]
    return verb, verb.right[0], REFLEXIVES[not plural]


def _participle(grammar: Grammar, plural: bool) -> Contrast:
    verb = grammar.passive(grammar.simple_noun_phrase("nsubj", plural), plural)
    return verb, verb, verb.lemma + "s"


def _transitivity(grammar: Grammar, plural: bool) -> Contrast:
    verb, _, _ = _agreement(grammar, plural)
    return verb, verb, grammar.lexicon.draw("intransitive", grammar.rng) + "s" * (not plural)


_PARADIGMS: dict[str, tuple[str, Callable[[Grammar, bool], Contrast]]] = {
    "agreement_adjacent": ("subject_verb_agreement", _agreement),
    "agreement_across_preposition": ("subject_verb_agreement", _across_preposition),
    "agreement_across_relative": ("subject_verb_agreement", _across_relative),
    "agreement_in_question": ("subject_verb_agreement", _question),
    "demonstrative_number": ("determiner_noun_agreement", _determiner),
    "reflexive_number": ("anaphor_agreement", _reflexive),
    "passive_participle": ("verb_form", _participle),
    "transitivity": ("argument_structure", _transitivity),
}


def minimal_pairs(
    grammar: Grammar, per_paradigm: int, excluded: Collection[str]
) -> Iterator[dict[str, str]]:
    """Records in BLiMP's layout, half with singular subjects, none in `excluded`."""
    for paradigm, (phenomenon, contrast) in _PARADIGMS.items():
        made: set[str] = set()
        while len(made) < per_paradigm:
            root, word, wrong_form = contrast(grammar, len(made) % 2 == 1)
            mark = "?" if contrast is _question else "."
            good = realise(root, mark).text
            word.form = wrong_form
            if good not in excluded and good not in made:
                made.add(good)
                yield {
                    "sentence_good": good,
                    "sentence_bad": realise(root, mark).text,
                    "UID": f"synthetic_{paradigm}",
                    "linguistics_term": phenomenon,
                }
