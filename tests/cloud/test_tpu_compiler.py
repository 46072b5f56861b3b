import pytest
from support import BOTH_LOSSES, STEP

import syntaxjax

pytestmark = [pytest.mark.isolated, pytest.mark.tpu]


@pytest.mark.parametrize(
    ("name", "settings"),
    [("mlm:tiny", BOTH_LOSSES), ("causal:tiny", BOTH_LOSSES), ("step:tiny", STEP)],
)
def test_each_family_compiles_for_v5e(name, settings):
    config = syntaxjax.load_config(name, settings | {"mesh.fsdp": 2, "mesh.tensor": 2})
    report = syntaxjax.compile_update(config, "v5e:2x2")
    assert report["fits"] and report["dtype"] == "bfloat16"
    assert report["state_and_batch_bytes"] < report["peak_bytes"]


def test_a_batch_that_is_too_large_does_not_fit():
    config = syntaxjax.load_config("causal:tiny", {"data.batch_size": 2**18})
    assert not syntaxjax.compile_update(config, "v5e:2x2")["fits"]
