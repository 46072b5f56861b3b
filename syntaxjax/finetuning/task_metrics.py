"""The metrics of GLUE and of other labelled tasks."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from syntaxjax.probes.results import pearson


def task_metrics(
    names: Sequence[str], labels: np.ndarray, predicted: np.ndarray
) -> dict[str, float]:
    """As in GLUE, F1 is that of class 1, and constant predictions have a correlation of 0."""

    def f1(of_class: int) -> float:
        true, guessed = labels == of_class, predicted == of_class
        return 2 * np.sum(true & guessed) / max(1, true.sum() + guessed.sum())

    def correlation(x: np.ndarray, y: np.ndarray) -> float:
        return float(np.nan_to_num(pearson(x, y)))

    metrics = {
        "accuracy": lambda: np.mean(labels == predicted),
        "f1": lambda: f1(1),
        "macro_f1": lambda: np.mean([f1(each) for each in np.union1d(labels, predicted)]),
        "matthews": lambda: correlation(labels, predicted),  # Pearson's, for two classes
        "pearson": lambda: correlation(labels, predicted),
        "spearman": lambda: correlation(stats.rankdata(labels), stats.rankdata(predicted)),
    }
    return {name: float(metrics[name]()) for name in names}
