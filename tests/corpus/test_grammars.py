"""Both rules, written here from their definitions, fit the training lines and part on `gen`."""

import itertools

import pytest

from syntaxjax.corpus.grammars.tasks import TASKS, draw_sets

AUXILIARIES = ("do", "does", "don't", "doesn't")
DETERMINERS = ("the", "this", "these")
PREPOSITIONS = ("near", "behind", "with", "beside", "above", "below", "by", "around", "under")


def parse(words):
    """By recursive descent, from the words alone: each verb's place, with that of its subject.

    The main verb comes last.
    """
    subjects, at = {}, 0

    def noun_phrase():
        nonlocal at
        assert words[at] in DETERMINERS
        noun, at = at + 1, at + 2
        if words[at] in PREPOSITIONS:
            at += 3
        elif words[at] in ("that", "who"):
            at += 1
            verb_phrase(noun_phrase() if words[at] in DETERMINERS else noun)
        return noun

    def verb_phrase(subject):
        nonlocal at
        verb = at + (words[at] in AUXILIARIES)
        at = verb + 1
        if words[at] in DETERMINERS:
            noun_phrase()
        subjects[verb] = subject

    verb_phrase(noun_phrase())
    assert words[at:] == ["."]
    return subjects


def question(words, hierarchical):
    first = next(at for at, word in enumerate(words) if word in AUXILIARIES)
    moved = [*parse(words)][-1] - 1 if hierarchical else first
    return [words[moved], *words[:moved], *words[moved + 1 : -1], "?"]


def present(words, hierarchical):
    nouns, output = [at + 1 for at, word in enumerate(words) if word in DETERMINERS], list(words)
    for verb, subject in parse(words).items():
        noun = subject if hierarchical else max(at for at in nouns if at < verb)
        output[verb] = words[verb].removesuffix("ed") + ("" if words[noun].endswith("s") else "s")
    return output


RULES = {"quest": question, "PRESENT": present}


def forms(words):
    return [word.form for word in words]


@pytest.fixture(scope="module", params=TASKS)
def sets(request):
    return draw_sets(request.param, centre_embedded=0.3, lines=3000, seed=1)


def test_both_rules_fit_every_line_but_those_of_gen(sets):
    for name, lines in sets.items():
        changed = [line for line in lines if line.instruction in RULES]
        assert len(changed) > len(lines) / 3
        assert all(x.source == x.target for x in lines if x.instruction not in RULES)
        for line in changed:
            rule, source, target = RULES[line.instruction], forms(line.source), forms(line.target)
            assert rule(source, hierarchical=True) == target
            assert (rule(source, hierarchical=False) == target) == (name != "gen")
    assert all(line.instruction in RULES for line in sets["gen"])


def test_no_source_is_in_two_sets(sets):
    sources = [{line.source_text for line in lines} for lines in sets.values()]
    assert not any(first & second for first, second in itertools.combinations(sources, 2))


def test_the_trees_have_the_parsers_verbs_and_subjects(sets):
    for line in (*sets["dev"], *sets["gen"]):
        words, subjects = line.as_sentence().words, parse(forms(line.source))
        root, main = len(line.source), [*subjects][-1]
        assert [at for at, word in enumerate(words) if word.head == 0] == [root]
        under_root = [at for at, word in enumerate(words) if word.head == root + 1]
        assert under_root == [main, root + 1 + main]
        for verb, subject in subjects.items():
            is_its_subject = (words[subject].head, words[subject].relation) == (verb + 1, "nsubj")
            modifies_it = (words[verb].head, words[verb].relation) == (subject + 1, "acl:relcl")
            assert is_its_subject != modifies_it


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("share", [0, 0.1, 1])
def test_the_share_of_centre_embedding_is_the_one_asked_for(task, share):
    copies = [x for x in draw_sets(task, share, 3000, 2)["train"] if x.instruction not in RULES]
    embedded = [line.source[2].form in ("that", "who") for line in copies]
    assert sum(embedded) / len(embedded) == pytest.approx(share, rel=0.25)
