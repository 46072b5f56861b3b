"""Filters against plain counts, and derived datasets against those that `prepare` would make."""

import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import command, write

import syntaxjax
from syntaxjax.cli.main import main
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.datasets.writer import DatasetWriter
from syntaxjax.corpus.derivation import derive as deriving
from syntaxjax.corpus.derivation.filters import FILTERS
from syntaxjax.corpus.derivation.reordering import Reordering
from syntaxjax.corpus.readers.treebank import format_sentence
from syntaxjax.corpus.sentence import Sentence

KINDS = ("reverse", "shuffle", "fixed_shuffle", "window:3")
#: For each filter, one sentence that has its construction alone: words, and two schemes' arcs.
TREES = {
    "passive": ("It was seen", "3/nsubj:pass 3/aux:pass 0/root", "3/nsubjpass 3/auxpass 0/root"),
    "subject_with_pp": (
        "Dogs near town bark",
        "4/nsubj 3/case 1/nmod 0/root",
        "4/nsubj 1/prep 2/pobj 0/root",
    ),
    "subject_with_relative": (
        "Dogs that run bark",
        "4/nsubj 3/nsubj 1/acl:relcl 0/root",
        "4/nsubj 3/nsubj 1/relcl 0/root",
    ),
    "demonstrative_adjective": ("These old dogs", "3/det 3/amod 0/root", "3/det 3/amod 0/root"),
    "existential_there": ("There are dogs", "2/expl 0/root 2/nsubj", "2/expl 0/root 2/attr"),
    "reflexive": ("Dogs see themselves", "2/nsubj 0/root 2/obj", "2/nsubj 0/root 2/dobj"),
    "a modified object": (
        "See dogs near town that run",
        "0/root 1/obj 4/case 2/nmod 6/nsubj 2/acl:relcl",
        "0/root 1/dobj 2/prep 3/pobj 6/nsubj 2/relcl",
    ),
    "a noun before the subject": ("Gas prices rose", *["2/nmod 3/nsubj 0/root"] * 2),
    "another expletive": ("It rains there", *["2/expl 0/root 2/advmod"] * 2),
    "an adjective elsewhere": (
        "Give these dogs old bones",
        *["0/root 3/det 1/dep 5/amod 1/dep"] * 2,
    ),
}


def has_construction(name, rows):
    """Without spaCy, from a form, a head and a relation for each word."""
    found = set()
    for number, (form, head, relation) in enumerate(rows, 1):
        form, later = form.lower(), rows[number:]
        children = {its for _, parent, its in later if parent == number}
        siblings = {its for _, parent, its in later if parent == head}
        is_subject = relation.startswith("nsubj") and head > number
        is_subject &= form not in ("what", "whatever", "whoever")
        tests = {
            "passive": relation.endswith(("pass", "agent")),
            "subject_with_pp": is_subject and children & {"nmod", "prep"},
            "subject_with_relative": is_subject and children & {"acl:relcl", "relcl"},
            "demonstrative_adjective": relation == "det"
            and form in ("this", "that", "these", "those")
            and "amod" in siblings,
            "existential_there": (form, relation) == ("there", "expl"),
            "reflexive": re.fullmatch("(my|your|him|her|it|one)self|(y?our|them)selves", form),
        }
        found |= {key for key, holds in tests.items() if holds}
    return name in found


def rows_of(sentence):
    return [(word.form, word.head, word.relation) for word in sentence.words]


def arcs_of(sentence):
    """What no order changes."""
    forms = ["root", *(word.form for word in sentence.words), "none"]
    return sorted((w.form, w.tag, w.lemma, w.relation, forms[w.head]) for w in sentence.words)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, request):
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(deriving, "_SENTENCES_PER_BLOCK", 100)


@pytest.fixture
def derived(tmp_path):
    def derive(data, name="derived", **options):
        syntaxjax.derive(data, tmp_path / name, **options)
        made = Dataset(tmp_path / name)
        made.check()
        return made

    return derive


@pytest.mark.parametrize("scheme", [1, 2], ids=["UD", "ClearNLP"])
def test_each_filter_finds_its_construction_and_no_other(prepared, derived, tmp_path, scheme):
    lines = []
    for tree in TREES.values():
        for number, word in enumerate(zip(tree[0].split(), tree[scheme].split(), strict=True), 1):
            head, relation = word[1].split("/")
            lines.append(f"{number}\t{word[0]}\t_\tX\t_\t_\t{head}\t{relation}\t_\t_")
        lines.append("")
    source = prepared(write(tmp_path / "trees.conllu", "\n".join(lines) + "\n"))
    for name in FILTERS:
        assert [x.text for x in derived(source.path, name, keep=name).train] == [TREES[name][0]]


@pytest.mark.slow
@pytest.mark.parametrize("parser", [None, "en_core_web_sm"])
def test_filters_agree_with_a_plain_count_on_a_treebank(prepared, public_data, parser):
    file = public_data / "ud" / "en_ewt-ud-dev.conllu"
    blocks = file.read_text().strip().split("\n\n")
    cells = [[line.split("\t") for line in block.splitlines()] for block in blocks]
    gold = [[(x[1], int(x[6]), x[7]) for x in rows if x[0].isdecimal()] for rows in cells]
    source, trees = prepared(file, "gold"), gold
    if parser:
        # The sentences that have any construction are enough, and are quicker to parse.
        wanted = [any(has_construction(name, rows) for name in FILTERS) for rows in gold]
        texts = [x.text for x, is_wanted in zip(source.train, wanted, strict=True) if is_wanted]
        source = prepared(texts, parser=parser, dev=["Geese honk."])
        trees = list(map(rows_of, source.train))
    for name in FILTERS:
        found = syntaxjax.derive(source.path, remove=name, dry_run=True)["matched_sentences"]
        assert found == sum(has_construction(name, rows) for rows in trees)
        in_gold = sum(has_construction(name, rows) for rows in gold)
        assert found == pytest.approx(in_gold, rel=0.25), name


def test_a_filtered_dataset_is_what_prepare_makes_of_those_sentences(
    dataset, prepared, derived, tmp_path
):
    source, made = Dataset(dataset), derived(dataset, remove="subject_with_pp")
    left = [x for x in source.train if not has_construction("subject_with_pp", rows_of(x))]
    expected = prepared(write(tmp_path / "left.conllu", "".join(map(format_sentence, left))))
    assert [x[:2] for x in made.train] == [x[:2] for x in left]
    assert made.manifest["train"] == expected.manifest["train"]
    assert made.manifest["tokens"] == expected.manifest["tokens"] < source.manifest["tokens"]
    np.testing.assert_array_equal(made.pos_counts, expected.pos_counts)
    assert (made.dev.hashes(), made.dev.counts) == (source.dev.hashes(), source.dev.counts)
    assert made.manifest["relations"] == source.manifest["relations"]


def test_a_pattern_its_file_and_a_function_choose_alike(dataset, derived, tmp_path, capsys):
    pattern = [
        {"RIGHT_ID": "verb", "RIGHT_ATTRS": {"pos": "VERB"}},
        {
            "LEFT_ID": "verb",
            "REL_OP": ">",
            "RIGHT_ID": "x",
            "RIGHT_ATTRS": {"DEP": {"in": {"obj"}}},
        },
    ]

    def has_object(sentence):
        words = sentence.words
        return any(w.relation == "obj" and words[w.head - 1].tag == "VERB" for w in words)

    expected = derived(dataset, "function", keep=has_object).manifest
    assert derived(dataset, "pattern", keep=pattern).manifest["train"] == expected["train"]
    file = write(tmp_path / "p.json", "\ufeff" + json.dumps([pattern], default=list))
    said = command(
        capsys, "derive", "--data", dataset, "--keep", file, "--out", file.parent / "x", "--dry_run"
    )
    assert (said["matched_sentences"], said["tokens"]) == (
        expected["sentences"],
        expected["tokens"],
    )
    assert len(said["examples"]) == 5
    assert not (tmp_path / "x").exists()


def test_features_are_matched_and_a_document_keeps_its_start(prepared, derived, tmp_path):
    tenses = ["Past", "Past", "Pres", "Pres"] * 75
    blocks = (
        "# newdoc\n" * (number % 4 == 0)
        + f"1\tw{number}\t_\tVERB\t_\tTense={x}|Mood=Ind\t0\troot\t_\t_\n"
        for number, x in enumerate(tenses)
    )
    source = prepared(write(tmp_path / "a.conllu", "\n".join(blocks)), test=["Geese honk."])
    past = [{"RIGHT_ID": "verb", "RIGHT_ATTRS": {"MORPH": {"IS_SUPERSET": ["Tense=Past"]}}}]
    made = derived(source.path, remove=past)
    expected = [(f"w{n}", n % 4 == 2) for n, tense in enumerate(tenses) if tense == "Pres"]
    assert [(x.text, x.starts_document) for x in made.train] == expected
    assert list(made.test) == list(source.test) != []


def test_a_control_has_as_many_tokens_from_random_sentences(dataset, derived):
    filtered, source = derived(dataset, "filtered", remove="subject_with_pp"), Dataset(dataset)
    first, again, other = (
        derived(dataset, name, size_of=filtered.path, seed=seed)
        for name, seed in (("a", 0), ("b", 0), ("c", 1))
    )
    shortest = source.train.columns["sentence_tokens"].min()
    assert 0 <= filtered.manifest["tokens"] - first.manifest["tokens"] < 2 * shortest
    assert first.train.fingerprint == again.train.fingerprint != other.train.fingerprint
    remaining = iter(source.train)
    assert all(any(x[:2] == y[:2] for y in remaining) for x in first.train)
    shares = [
        np.mean([has_construction("subject_with_pp", rows_of(x)) for x in data.train])
        for data in (source, first)
    ]
    assert shares[1] == pytest.approx(shares[0], abs=0.03)


@pytest.mark.parametrize("kind", KINDS)
def test_reordering_keeps_each_words_pieces_tag_and_parent(dataset, derived, kind):
    source, made = Dataset(dataset), derived(dataset, reorder=kind)
    for before, after in zip([*source.train, *source.dev], [*made.train, *made.dev], strict=True):
        assert arcs_of(after) == arcs_of(before)
        assert all(after.text[word.start : word.end] == word.form for word in after.words)
        if kind == "reverse":
            assert after.text.split() == before.text.split()[::-1]
        elif kind != "shuffle":  # bare text, as a pair has, is split as the parsed text was
            assert after.text == Reordering(kind).of_pair(before.text, "")[0] != before.text
    assert made.manifest["train"] == source.manifest["train"]
    np.testing.assert_array_equal(made.pos_counts, source.pos_counts)
    assert made.hashes() == source.hashes()


@pytest.mark.parametrize("name", ["hebrew.conllu", "space_token.conllu", "brackets.mrg"])
def test_fused_and_spaced_words_stay_whole_and_brackets_go(prepared, derived, cases, name):
    source = prepared(cases / "treebanks" / name)
    made = derived(source.path, reorder="reverse")
    for before, after in zip(source.train, made.train, strict=True):
        written = [sorted(x.text[w.start : w.end] for w in x.words) for x in (before, after)]
        assert (arcs_of(after), written[1]) == (arcs_of(before), written[0])
        assert not after.has_brackets


def test_a_speakers_label_and_the_spaces_stay_in_place():
    moved = Reordering("reverse").apply(Sentence(" *MOT: don't look, dear."), "")
    assert moved.text == " *MOT: dear. look, don't"


@settings(derandomize=True, deadline=None, max_examples=60)
@given(length=st.integers(2, 40), seed=st.integers(0, 99), window=st.integers(2, 12))
def test_shuffles_are_permutations_of_their_kind(length, seed, window):
    places = list(range(length))
    for kind in ("fixed_shuffle", f"window:{window}"):
        order = Reordering(kind, seed).order(length, "one")
        assert sorted(order) == places != order == Reordering(kind, seed).order(length, "another")
    assert [place // window for place in order] == [place // window for place in places]

    words = [f"w{place}" for place in places]
    good, bad, longer = (" ".join(x) for x in (words, ["x", *words[1:]], [*words, "y"]))
    fresh = Reordering("shuffle", seed)
    first, second = fresh.of_pair(good, bad)
    assert (second, first) == fresh.of_pair(bad, good) == (first.replace("w0", "x"), first)
    first, second = fresh.of_pair(good, longer)
    assert first.split() == [word for word in second.split() if word != "y"]


def test_copies_of_a_sentence_get_fresh_shuffles_and_stored_models_keep_theirs(prepared, derived):
    source = prepared(["a b c d e f g h i j."] * 150)
    made = derived(source.path, reorder="shuffle")
    assert len({sentence.text for sentence in made.train}) == 150
    assert made.manifest["train"] == source.manifest["train"]
    assert Reordering("fixed_shuffle", 1).order(6, "") == [3, 5, 4, 0, 1, 2]


def test_a_killed_command_goes_on_to_the_same_dataset(dataset, derived, tmp_path, monkeypatch):
    options = {"remove": "subject_with_pp", "reorder": "shuffle"}
    whole, append = derived(dataset, "whole", **options), DatasetWriter.append

    def dies(writer, part, chunk):
        if writer.chunks == 3:
            with (tmp_path / "killed" / "train" / "token_id.bin").open("ab") as file:
                file.write(b"half")
            raise KeyboardInterrupt
        append(writer, part, chunk)

    with monkeypatch.context() as patch:
        patch.setattr(DatasetWriter, "append", dies)
        with pytest.raises(KeyboardInterrupt):
            derived(dataset, "killed", **options)
    with pytest.raises(syntaxjax.UserError, match="other input or options"):
        derived(dataset, "killed", reorder="reverse")
    assert derived(dataset, "killed", **options).manifest == whole.manifest
    assert derived(dataset, "killed", **options).manifest == whole.manifest


def test_a_dataset_of_the_first_release_can_be_derived_from(cases, derived):
    source = Dataset(cases.parent / "stored" / "v1" / "dataset")
    short = derived(source.path, keep=lambda sentence: len(sentence.text) % 2, reorder="reverse")
    expected = [x.text.split()[::-1] for x in source.train if len(x.text) % 2]
    assert [x.text.split() for x in short.train] == expected
    with pytest.raises(syntaxjax.UserError, match="An earlier release made it"):
        derived(source.path, "refused", remove=one_word(MORPH="Tense=Past"))


def one_word(**attributes):
    return json.dumps([{"RIGHT_ID": "word", "RIGHT_ATTRS": attributes}])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Say what to change"),
        (["--remove", "pasive"], "Did you mean passive"),
        (["--remove", "nowhere.json"], "nowhere.json"),
        (["--remove", "[{"], "not valid JSON"),
        (["--remove", '[{"DEP": "obj"}]'], "list of words"),
        (["--remove", one_word(COLOUR="red")], "refuses the pattern"),
        (["--remove", one_word(LOWER="zzz")], "matches none"),
        (["--keep", one_word(DEP="root")], "matches all"),
        (["--remove", one_word(DEP="dobj")], "'dobj', which"),
        (["--remove", one_word(DEP={"NOT_IN": ["ROOT"]})], "Did you mean root"),
        (["--remove", one_word(MORPH="Tense=Past")], "needs morphological features"),
        (["--remove", one_word(ENT_TYPE="ORG")], "no dataset stores"),
        (["--remove", "passive", "--keep", "passive"], "not both"),
        (["--reorder", "window:1"], "window:N"),
        (["--reorder", "reverse", "--out", "DATA"], "the dataset that is read"),
        (["--reorder", "reverse", "--out", "DATA/test/../inside"], "the dataset that is read"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(dataset, tmp_path, capsys, flags, message):
    flags = [flag.replace("DATA", str(dataset)) for flag in flags]
    assert main(["derive", "--data", str(dataset), "--out", str(tmp_path / "out"), *flags]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_unfit_sources_are_refused(dataset, prepared, derived, cases, tmp_path):
    raw = prepared(["The dogs sleep.", "A cat sings."], "raw").path
    chinese = prepared(cases / "text" / "chinese.txt", "chinese").path
    damaged = shutil.copytree(dataset, tmp_path / "damaged")
    heads = damaged / "train" / "word_head.bin"
    heads.write_bytes(bytes(heads.stat().st_size))
    for data, options, message in (
        (raw, {"remove": "passive"}, "needs parsed text"),
        (raw, {"size_of": dataset}, "the smaller dataset"),
        (derived(raw, "moved", reorder="reverse").path, {"reorder": "reverse"}, "already"),
        (chinese, {"reorder": "reverse"}, "without spaces"),
        (damaged, {"reorder": "reverse"}, "does not agree"),
        (
            raw,
            {"keep": lambda sentence: sentence.words[0]},
            r"test_derive.py, line \d+: IndexError",
        ),
    ):
        with pytest.raises(syntaxjax.UserError, match=message):
            derived(data, "refused", **options)
