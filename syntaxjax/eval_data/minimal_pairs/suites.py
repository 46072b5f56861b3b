"""Recognising BLiMP and Zorro, and telling a part of either from the whole."""

import zlib
from collections.abc import Mapping, Sequence

_BLIMP_NAMES = (
    "adjunct_island anaphor_gender_agreement anaphor_number_agreement animate_subject_passive "
    "animate_subject_trans causative complex_NP_island "
    "coordinate_structure_constraint_complex_left_branch "
    "coordinate_structure_constraint_object_extraction determiner_noun_agreement_1 "
    "determiner_noun_agreement_2 determiner_noun_agreement_irregular_1 "
    "determiner_noun_agreement_irregular_2 determiner_noun_agreement_with_adj_2 "
    "determiner_noun_agreement_with_adj_irregular_1 "
    "determiner_noun_agreement_with_adj_irregular_2 determiner_noun_agreement_with_adjective_1 "
    "distractor_agreement_relational_noun distractor_agreement_relative_clause drop_argument "
    "ellipsis_n_bar_1 ellipsis_n_bar_2 existential_there_object_raising "
    "existential_there_quantifiers_1 existential_there_quantifiers_2 "
    "existential_there_subject_raising expletive_it_object_raising inchoative intransitive "
    "irregular_past_participle_adjectives irregular_past_participle_verbs "
    "irregular_plural_subject_verb_agreement_1 irregular_plural_subject_verb_agreement_2 "
    "left_branch_island_echo_question left_branch_island_simple_question "
    "matrix_question_npi_licensor_present npi_present_1 npi_present_2 only_npi_licensor_present "
    "only_npi_scope passive_1 passive_2 principle_A_c_command principle_A_case_1 "
    "principle_A_case_2 principle_A_domain_1 principle_A_domain_2 principle_A_domain_3 "
    "principle_A_reconstruction regular_plural_subject_verb_agreement_1 "
    "regular_plural_subject_verb_agreement_2 sentential_negation_npi_licensor_present "
    "sentential_negation_npi_scope sentential_subject_island superlative_quantifiers_1 "
    "superlative_quantifiers_2 tough_vs_raising_1 tough_vs_raising_2 transitive wh_island "
    "wh_questions_object_gap wh_questions_subject_gap wh_questions_subject_gap_long_distance "
    "wh_vs_that_no_gap wh_vs_that_no_gap_long_distance wh_vs_that_with_gap "
    "wh_vs_that_with_gap_long_distance "
)
BLIMP = set(_BLIMP_NAMES.lower().split())
#: Each paradigm, and the CRC-32 of the first two lines of its published file.
ZORRO = {
    "agreement_determiner_noun-across_1_adjective": 0xB0F862A1,
    "agreement_determiner_noun-between_neighbors": 0x6AABC6B4,
    "agreement_subject_verb-across_prepositional_phrase": 0x501C3BFA,
    "agreement_subject_verb-across_relative_clause": 0x6F0E801C,
    "agreement_subject_verb-in_question_with_aux": 0x54C646D4,
    "agreement_subject_verb-in_simple_question": 0x2EFB903B,
    "anaphor_agreement-pronoun_gender": 0x0D3444D7,
    "argument_structure-dropped_argument": 0x957859DD,
    "argument_structure-swapped_arguments": 0xE1075967,
    "argument_structure-transitive": 0x97E4D185,
    "binding-principle_a": 0xC3B1E438,
    "case-subjective_pronoun": 0x6BE31981,
    "ellipsis-n_bar": 0x895F0872,
    "filler-gap-wh_question_object": 0xE6FFB1A1,
    "filler-gap-wh_question_subject": 0xC1F0709C,
    "irregular-verb": 0x97FC411F,
    "island-effects-adjunct_island": 0xBA7149CF,
    "island-effects-coordinate_structure_constraint": 0x38DE7177,
    "local_attractor-in_question_with_aux": 0x8ABA506A,
    "npi_licensing-matrix_question": 0x9A7F71D8,
    "npi_licensing-only_npi_licensor": 0x69F74028,
    "quantifiers-existential_there": 0x7F88761C,
    "quantifiers-superlative": 0x689DF84B,
}
#: Each suite's paradigms, and the number of pairs in a paradigm.
_SUITES = {"BLiMP": (BLIMP, 1000), "Zorro": (ZORRO, 2000)}
#: Other suites share a name or two with BLiMP, such as `transitive`.
_LEAST_SHARE = 0.5


def starts_as_zorro(lines: Sequence[str]) -> bool:
    """Whether the first pair is that of one of Zorro's files, in the same order."""
    return zlib.crc32("\n".join(lines[:2]).encode()) in ZORRO.values()


def is_zorro(name: str, lines: Sequence[str]) -> bool:
    """A file of Zorro's under any name; or, under its own name, a sample or another revision."""
    is_tokenised = all(line.endswith((" .", " ?")) for line in lines)
    is_reordered = starts_as_zorro(lines[1::-1])
    return is_tokenised and (starts_as_zorro(lines) or (name in ZORRO and not is_reordered))


def part_of_suite(sizes: Mapping[str, int]) -> str | None:
    """In words, if these paradigms with these numbers of pairs are some of a suite and not all."""
    for suite, (paradigms, pairs_in_each) in _SUITES.items():
        own = [size for name, size in sizes.items() if name.lower() in paradigms]
        pairs, whole = sum(own), len(paradigms) * pairs_in_each
        if len(own) > _LEAST_SHARE * len(sizes) and pairs < whole:
            return (
                f"Part of {suite}: {len(own)} of {len(paradigms)} paradigms, "
                f"{pairs:,} of {whole:,} pairs"
            )
    return None
