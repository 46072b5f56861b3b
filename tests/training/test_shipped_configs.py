"""Each shipped config, at a small size, trains to the losses that it always has.

A change that is meant to alter them replaces their values in shipped_losses.json.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from support import logged

import syntaxjax

HERE = Path(__file__).parent
STORED = json.loads((HERE / "shipped_losses.json").read_text())
QUICK = ("causal:base", "sudden_drops:multistage", "smoothing:paced_high", "step:small")
CONFIGS = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.slow)
    for name in STORED
    if ":" in name
]


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_trains_to_the_same_losses_at_a_small_size(name, tmp_path):
    keys = STORED["smaller"] | {"data.path": HERE.parent / "stored" / "v1" / "dataset"}
    if name.startswith("step"):
        keys |= STORED["smaller_step"]
    syntaxjax.train(syntaxjax.load_config(name, keys), tmp_path)
    for key, expected in STORED[name].items():
        np.testing.assert_allclose(logged(tmp_path, key), expected, rtol=2e-5, err_msg=key)
