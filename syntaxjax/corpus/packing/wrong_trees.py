"""Trees that have little in common with a sentence's own, and the statistics of the corpus's.

Shape letters: N sentences of one length, M candidates.
"""

import numpy as np
import scipy

from syntaxjax.corpus.packing import trees
from syntaxjax.corpus.packing.constituents import Bracketings
from syntaxjax.corpus.packing.trees import Trees

# A stored run draws its trees again when it resumes, so other numbers need another kind of control.
_REAL_CANDIDATES, _REORDERED_CANDIDATES, _INVENTED_CANDIDATES = 32, 96, 48
#: Which of a true tree's parts to avoid first, where no tree avoids them all.
_PRIORITY = {"arcs": 4, "undirected_arcs": 2, "brackets": 1, "relations": 1}
#: In words. Comparing distances takes time that grows with the square of the length.
_LONGEST_WITH_LIMITED_DISTANCES = 40
_CORRECTIONS, _STATISTICS_NOISE = 2, 0.05


def another_of_each_group(groups: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A permutation within the groups, which moves every item that is not alone in its own."""
    shuffled = random.permutation(len(groups))
    order = shuffled[np.argsort(groups[shuffled], kind="stable")]
    firsts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    following = np.roll(order, -1)
    following[np.roll(firsts, -1) - 1] = order[firsts]  # each group's last takes its first
    others = np.empty_like(order)
    others[order] = following
    return others


def wrong_trees(true: Trees, random: np.random.Generator) -> Trees:
    """Each sentence is dealt another's tree, and keeps it if the two have little in common.

    Otherwise it takes a candidate that has little in common with its own, and nearly the
    statistics of the tree that it was dealt. The candidates are the corpus's trees, as they are and
    with their words reordered, and trees of random shapes, for a corpus that has few of its own.
    """
    donors = another_of_each_group(np.zeros(len(true), int), random)
    wrong = true[donors]
    excess = sum(
        _excess(trees.shared_by_row(parts, parts[donors])[:, None], parts)
        for parts in true.parts.values()
    )
    true_NP = _limited_distances(true)
    most_distances = true_NP.shape[1] // 3
    keeps_distances = np.sum(true_NP == true_NP[donors], axis=1) > most_distances
    again = np.flatnonzero(np.ravel(excess) | keeps_distances)
    if not len(again):
        return wrong

    real = true[random.permutation(len(true))[:_REAL_CANDIDATES]]
    varied = true[random.integers(len(true), size=_REORDERED_CANDIDATES)]
    invented = varied[np.arange(_INVENTED_CANDIDATES)].reattached(random)
    candidates = trees.joined(real, trees.joined(varied, invented).reordered(random))
    excess_NM = np.zeros((len(again), len(candidates)), np.int64)
    for name, parts in true.parts.items():
        shared = trees.shared_by_pair(parts[again], candidates.parts[name])
        excess_NM += _PRIORITY[name] * _excess(shared, parts[again])
    # Distances come last: no tree is preferred for them that shares more of the rest.
    shared = _equal_by_pair(true_NP[again], _limited_distances(candidates))
    excess_NM = excess_NM * (true_NP.shape[1] + 1) + np.maximum(shared - most_distances, 0)

    chosen = _choose(true.statistics[donors[again]], candidates.statistics, excess_NM, random)
    wrong.heads[again] = candidates.heads[chosen]
    wrong.relations[again] = candidates.relations[chosen]
    return wrong


def wrong_brackets(true: Bracketings, random: np.random.Generator) -> Bracketings:
    """As `wrong_trees`. The corpus's trees are candidates as they are, and shifted."""
    donors = another_of_each_group(np.zeros(len(true), int), random)
    wrong, parts = true[donors], true.brackets
    again = np.flatnonzero(_excess(trees.shared_by_row(parts, parts[donors])[:, None], parts))
    if not len(again):
        return wrong

    real = true[random.permutation(len(true))[:_REAL_CANDIDATES]]
    shifted = true[random.integers(len(true), size=_REORDERED_CANDIDATES)].shifted(random)
    invented = true.invented(_INVENTED_CANDIDATES, random)
    candidates = Bracketings(np.vstack([real.depths, shifted.depths, invented.depths]))
    excess_NM = _excess(trees.shared_by_pair(parts[again], candidates.brackets), parts[again])
    chosen = _choose(true.statistics[donors[again]], candidates.statistics, excess_NM, random)
    wrong.depths[again] = candidates.depths[chosen]
    return wrong


def _choose(
    dealt: np.ndarray, offered: np.ndarray, excess_NM: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """[N] among the candidates of the least excess, that nearest to the `dealt` statistics."""
    # The noise gives sentences of one shape different trees.
    wanted = dealt + random.normal(0, _STATISTICS_NOISE, dealt.shape)
    is_too_like = excess_NM > np.min(excess_NM, axis=1, keepdims=True)
    for _ in range(1 + _CORRECTIONS):
        distances = scipy.spatial.distance.cdist(wanted, offered, "sqeuclidean")
        chosen = np.argmin(np.where(is_too_like, np.inf, distances), axis=1)
        # Trees that avoid the true arcs have longer ones, for example. Aim as far the other way.
        wanted += np.mean(dealt - offered[chosen], axis=0)
    return chosen


def _limited_distances(some: Trees) -> np.ndarray:
    """[N, P] for the P pairs of words; none in a very long sentence."""
    if some.length > _LONGEST_WITH_LIMITED_DISTANCES:
        return np.zeros((len(some), 0), np.int8)
    first, second = np.triu_indices(some.length, 1)
    return some.distances()[:, first, second].astype(np.int8)


def _equal_by_pair(distances_NP: np.ndarray, others_MP: np.ndarray) -> np.ndarray:
    """[N, M] how many distances each tree has in common with each of the others."""
    distances_PN = np.ascontiguousarray(distances_NP.T)  # NumPy sums whole rows fastest
    equal = [np.sum(distances_PN == other[:, None], axis=0, dtype=np.int16) for other in others_MP]
    return np.stack(equal, axis=1).astype(np.int64)


def _excess(shared_NM: np.ndarray, parts_NL: np.ndarray) -> np.ndarray:
    """[N, M] how many more of a true tree's parts are shared than may be."""
    allowed = np.minimum(np.sum(parts_NL >= 0, axis=1), parts_NL.shape[1] - 1) // 3
    return np.maximum(shared_NM - allowed[:, None].astype(shared_NM.dtype), 0)
