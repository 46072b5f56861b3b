"""Checkpoints from before a T5's layers were renamed."""

import numpy as np

from syntaxjax.storage.migrations.checkpoints import upgrade_checkpoint


def test_only_a_t5s_layers_are_renamed():
    stack = {"blocks": {"0": {"attention": {"query": {"kernel": np.ones((2, 2))}}}}}
    of_t5 = upgrade_checkpoint({"params": {"body": stack, "decoder": stack}}, average_decay=0)
    assert list(of_t5) == [f"params.{part}.blocks.0.query.kernel" for part in ("body", "decoder")]
    of_user = upgrade_checkpoint({"params": {"body": stack}}, average_decay=0)
    assert list(of_user) == ["params.body.blocks.0.attention.query.kernel"]
