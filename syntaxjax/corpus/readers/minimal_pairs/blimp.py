"""Telling a part of BLiMP from the whole, since only the whole compares with published scores."""

from collections.abc import Mapping

_NAMES = (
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
PARADIGMS = frozenset(_NAMES.lower().split())
_PAIRS_IN_A_PARADIGM = 1000
#: Other suites share a name or two with BLiMP, such as `transitive`.
_LEAST_SHARE = 0.5


def part_of_blimp(sizes: Mapping[str, int]) -> str | None:
    """In words, if these paradigms with these numbers of pairs are some of BLiMP and not all."""
    own = {name: size for name, size in sizes.items() if name.lower() in PARADIGMS}
    pairs, whole = sum(own.values()), len(PARADIGMS) * _PAIRS_IN_A_PARADIGM
    if len(own) <= _LEAST_SHARE * len(sizes) or pairs >= whole:
        return None
    return f"Part of BLiMP: {len(own)} of {len(PARADIGMS)} paradigms, {pairs:,} of {whole:,} pairs"
