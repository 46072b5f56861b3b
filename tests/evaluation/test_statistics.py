"""The paired test keeps its level, from 20 to 67,000 pairs and from 2 to 10 seeds."""

import numpy as np
import pytest
from scipy import stats

from syntaxjax.evaluation import statistics
from syntaxjax.evaluation.statistics import ItemNoise, PairedTest, ShareTest, noise_from_jackknife
from syntaxjax.probes.results import ratio_jackknife

STUDIES, ARMS = 300, 10


def correct_by_group(random, pairs, seeds, of_seed, of_items, gain=0.0):
    """[seeds, groups] counts of one arm. It is better or worse on some items in all its seeds."""
    groups = min(pairs, 40)
    size = pairs // groups
    accuracy = 0.6 + gain + random.normal(0, of_seed * 0.5 / pairs**0.5, (seeds, 1))
    accuracy = accuracy + random.normal(0, of_items / size**0.5, groups)
    return random.binomial(size, np.clip(accuracy, 0, 1))


def paired_test(arm, baseline, pairs):
    gained = arm - baseline
    kept = pairs - pairs // gained.shape[1]
    left_out = (gained.sum(axis=1, keepdims=True) - gained) / kept
    return PairedTest(gained.sum(axis=1) / pairs, noise_from_jackknife(left_out), 1 / pairs)


@pytest.mark.parametrize(
    ("pairs", "seeds", "of_seed", "of_items"),
    [
        (20, 2, 0, 0),
        (20, 3, 0, 0),
        (20, 3, 3, 0),
        (20, 10, 0, 0.3),
        (1000, 2, 1, 0),
        (1000, 5, 1, 0.3),
        (67_000, 2, 3, 0),
        (67_000, 10, 1, 0.3),
    ],
)
def test_among_ten_equal_arms_a_false_verdict_is_rare(pairs, seeds, of_seed, of_items):
    random, has_verdict = np.random.default_rng(0), []
    for _ in range(STUDIES):
        baseline, *arms = (
            correct_by_group(random, pairs, seeds, of_seed, of_items) for _ in range(ARMS)
        )
        p_values = [paired_test(arm, baseline, pairs).p_value() for arm in arms]
        # Holm's correction leaves a verdict just when the smallest p-value passes its first step.
        has_verdict.append(min(p_values) < 0.05 / len(p_values))
    assert np.mean(has_verdict) < 0.08  # 5%, and the simulation's own error


@pytest.mark.parametrize(("seeds", "of_seed", "of_items"), [(3, 3, 0), (10, 1, 0.3)])
def test_the_test_is_not_needlessly_cautious(seeds, of_seed, of_items):
    random = np.random.default_rng(0)

    def one():
        arms = [correct_by_group(random, 1000, seeds, of_seed, of_items) for _ in range(2)]
        return paired_test(*arms, 1000).p_value() < 0.05

    assert np.mean([one() for _ in range(2000)]) == pytest.approx(0.05, abs=0.015)


def test_without_items_it_is_students_test():
    test, student = PairedTest([0.4, 1.1, 0.7]), stats.ttest_1samp([0.4, 1.1, 0.7], 0)
    assert test.p_value() == pytest.approx(student.pvalue)
    assert test.interval() == pytest.approx(student.confidence_interval())


def test_if_the_seeds_agree_on_every_item_it_is_students_test_over_the_items():
    gained = np.random.default_rng(0).normal(0.2, 1, 30)
    left_out = [ratio_jackknife(gained, np.ones(30))] * 3
    test = PairedTest([gained.mean()] * 3, noise_from_jackknife(left_out))
    student = stats.ttest_1samp(gained, 0)
    assert test.p_value() == pytest.approx(student.pvalue)
    assert test.interval() == pytest.approx(student.confidence_interval())


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_equal_differences_of_unknown_noise_get_the_sign_test_and_no_interval(seeds):
    test = PairedTest([0.3 - 0.1, *[0.2] * (seeds - 1)])  # equal, but for rounding
    assert test.p_value() == pytest.approx(stats.binomtest(seeds, seeds).pvalue)
    assert (test.interval(), test.detectable()) == ((None, None), None)
    assert PairedTest([0.0] * seeds).p_value() == 1


@pytest.mark.parametrize(("seeds", "level"), [(2, 0.05), (3, 0.005), (10, 0.05)])
def test_the_detectable_difference_is_found_four_times_in_five(seeds, level):
    random = np.random.default_rng(0)
    seen = random.normal(size=seeds)
    repeats = random.normal(PairedTest(seen).detectable(level), seen.std(ddof=1), (seeds, 20_000))
    assert np.mean(stats.ttest_1samp(repeats, 0).pvalue < level) == pytest.approx(0.8, abs=0.01)


def test_the_seeds_needed_find_a_difference_four_times_in_five_despite_the_items():
    random, of_seed, of_items = np.random.default_rng(0), 2.0, 0.25
    seen = stats.zscore(random.normal(size=3), ddof=1) * of_seed
    items = ItemNoise(total=of_items**2, shared=of_items**2)
    seeds = PairedTest(seen, items).seeds_needed(1.0)
    repeats = random.normal(1, of_items, (600, 1)) + random.normal(0, of_seed, (600, seeds))
    found = [PairedTest(repeat, items).interval()[0] > 0 for repeat in repeats]
    assert np.mean(found) == pytest.approx(0.8, abs=0.05)
    assert PairedTest(seen, items).seeds_needed(2.7 * of_items) is None  # 1.96 + 0.84 are needed


def test_the_seeds_needed_for_a_share_find_it_four_times_in_five():
    random, few = np.random.default_rng(0), ShareTest([100] * 5)
    assert (few.p_value(), few.detectable()) == (pytest.approx(2 / 2**5), None)
    seeds = few.seeds_needed(50)
    outcomes = random.binomial(1, [0.75, 0.25], (1000, seeds, 2)) @ [100, -100]
    found = [ShareTest(repeat).p_value() < 0.05 for repeat in outcomes]
    assert np.mean(found) == pytest.approx(0.8, abs=0.05)
    assert ShareTest(outcomes[0]).detectable() == pytest.approx(49, abs=1)


def test_holms_correction():
    assert statistics.holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


def test_copies_of_an_item_add_no_certainty():
    scores = np.random.default_rng(0).normal(size=20)
    five_times = ratio_jackknife(np.repeat(scores, 5), np.ones(100), keys=np.repeat(scores, 5))
    assert five_times == pytest.approx(ratio_jackknife(scores, np.ones(20)))
