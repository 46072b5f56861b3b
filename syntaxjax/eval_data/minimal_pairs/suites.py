"""Telling a part of BLiMP or Zorro from the whole, which alone compares with published scores."""

from collections.abc import Mapping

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
ZORRO = {
    "agreement_determiner_noun-across_1_adjective",
    "agreement_determiner_noun-between_neighbors",
    "agreement_subject_verb-across_prepositional_phrase",
    "agreement_subject_verb-across_relative_clause",
    "agreement_subject_verb-in_question_with_aux",
    "agreement_subject_verb-in_simple_question",
    "anaphor_agreement-pronoun_gender",
    "argument_structure-dropped_argument",
    "argument_structure-swapped_arguments",
    "argument_structure-transitive",
    "binding-principle_a",
    "case-subjective_pronoun",
    "ellipsis-n_bar",
    "filler-gap-wh_question_object",
    "filler-gap-wh_question_subject",
    "irregular-verb",
    "island-effects-adjunct_island",
    "island-effects-coordinate_structure_constraint",
    "local_attractor-in_question_with_aux",
    "npi_licensing-matrix_question",
    "npi_licensing-only_npi_licensor",
    "quantifiers-existential_there",
    "quantifiers-superlative",
}
#: Each suite's paradigms, and the number of pairs in a paradigm.
_SUITES = {"BLiMP": (BLIMP, 1000), "Zorro": (ZORRO, 2000)}
#: Other suites share a name or two with BLiMP, such as `transitive`.
_LEAST_SHARE = 0.5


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
