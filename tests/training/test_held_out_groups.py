"""The held-out loss by groups of rows, from which a report takes the noise of the text."""

import numpy as np
import pytest
from support import config_for, logged

from syntaxjax.runs.setup import set_up_run
from syntaxjax.runs.validation import validate
from syntaxjax.storage.records import read_json
from syntaxjax.training.logs import HELD_OUT_GROUPS
from syntaxjax.training.trainer import held_out_loss


def test_the_stored_groups_add_up_to_the_last_logged_loss(masked):
    stored = read_json(masked.run.path / HELD_OUT_GROUPS)
    assert stored["step"] == masked.step and len(stored["totals"]) > 1
    assert sum(stored["counts"]) == logged(masked.run.path, "dev_targets")[-1]
    loss = logged(masked.run.path, "dev_cross_entropy")[-1]
    assert sum(stored["totals"]) / sum(stored["counts"]) == pytest.approx(loss, rel=1e-6)


def test_the_groups_of_weighted_rows_are_the_same_for_any_batch_size(dataset):
    results, params = [], None
    for size in (8, 20):
        keys = {
            "data.batch_size": size,
            "data.sequence_length": 10,
            "eval.tokens": 0,
            "model.layers": 1,
        }
        setup = set_up_run(validate(config_for(dataset, keys, "hybrid:tiny")))
        params = params or setup.trainer.initial_state({}).params
        results.append(held_out_loss(setup.trainer, setup.tasks.held_out)(params))
    (line, groups), (_, of_larger) = results
    np.testing.assert_allclose(groups, of_larger, rtol=1e-5)
    total, count = groups.sum(axis=0)
    assert len(groups) == 41 and total / count == pytest.approx(line["dev_cross_entropy"], rel=1e-6)
