"""Whether the run in a folder is the one that a command asks for."""

import dataclasses
from pathlib import Path

import pytest

from syntaxjax.config.component import Role
from syntaxjax.runs.resuming import changes_from
from syntaxjax.runs.run import Run

STORED = Path(__file__).parents[1] / "stored" / "v3"


@pytest.mark.parametrize(
    ("version", "source", "is_same"),
    [
        ("0.1.0", "a+b", True),
        ("0.1.0", "c+b", False),
        ("0.2.0", "a+b", False),
        ("0.2.0", "a", True),
    ],
)
def test_only_the_first_releases_hash_may_lack_its_second_part(version, source, is_same):
    run = Run.open(next(STORED.rglob("run.json")).parent)

    def with_own_loss(source):
        loss = {"type": "loss", "name": "mine", "source": source, "roles": {}, "description": ""}
        components = [*run.record["components"], loss]
        return run.record | {"components": components, "versions": {"syntaxjax": version}}

    stored = dataclasses.replace(run, record=with_own_loss("a"))
    changes = changes_from(stored, with_own_loss(source), [Role.BRANCH])
    assert changes == ([] if is_same else ["other code for mine"])
