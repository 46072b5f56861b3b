"""The paradigm and phenomenon of each pair. Accuracy is a mean over paradigms, so they matter."""

import collections
from collections.abc import Sequence

from syntaxjax.eval_data.minimal_pairs.survey import Group, Survey
from syntaxjax.eval_data.tables import group_key, usual_spellings

# BLiMP's paper counts its two s-selection paradigms under argument structure.
_BLIMP_PHENOMENA = {"s-selection": "argument_structure"}


def name_groups(surveys: Sequence[Survey]) -> list[dict[Group, Group]]:
    """For each source, a map from its groups as they are written to the ones that are reported."""
    files_having = collections.defaultdict(set)
    for survey in surveys:
        for paradigm, phenomenon in survey.groups:
            if not paradigm:
                files_having[group_key(phenomenon)].add(survey.source.paradigm)
    shared = {phenomenon for phenomenon, names in files_having.items() if len(names) > 1}
    filled = [
        {group: _filled_in(group, survey, shared) for group in survey.groups} for survey in surveys
    ]

    paradigm_sizes, phenomenon_sizes = collections.Counter[str](), collections.Counter[str]()
    for survey, groups in zip(surveys, filled, strict=True):
        for written, (paradigm, phenomenon) in groups.items():
            paradigm_sizes[paradigm] += survey.groups[written]
            phenomenon_sizes[phenomenon] += survey.groups[written]
    paradigms, phenomena = usual_spellings(paradigm_sizes), usual_spellings(phenomenon_sizes)
    return [
        {written: (paradigms[group[0]], phenomena[group[1]]) for written, group in groups.items()}
        for groups in filled
    ]


def _filled_in(group: Group, survey: Survey, shared_phenomena: set[str]) -> Group:
    paradigm, phenomenon = group
    file_name = survey.source.paradigm
    if not paradigm and phenomenon and group_key(phenomenon) in shared_phenomena:
        # Files that share a phenomenon are its paradigms, as in TurBLiMP.
        alone = len({group_key(name) for _, name in survey.groups}) == 1
        paradigm = file_name if alone else f"{file_name}/{phenomenon}"
    paradigm = paradigm or phenomenon or file_name
    phenomenon = phenomenon or survey.source.phenomenon or paradigm
    return paradigm, _BLIMP_PHENOMENA.get(phenomenon, phenomenon)
