"""Settings for the tests and the doctests. They run on four simulated CPU devices."""

import gc
import os
import socket

# Before NumPy is imported. Two workers share the cores, and idle threads of BLAS and OpenMP spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import hypothesis
import jax
import pytest

os.environ["JAX_PLATFORMS"] = "cpu"  # for the commands that tests start
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)

# Tiny models take far longer to compile than to run. XLA_FLAGS= tests the compiler's defaults.
_quick_compilation = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):  # later versions abort on this flag
    _quick_compilation += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _quick_compilation)

# JAX keeps millions of objects, and at its usual pace the collector takes a tenth of the time.
gc.set_threshold(20_000)

hypothesis.settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory):
    """Many tests compile the same small programs."""
    base = tmp_path_factory.getbasetemp()
    folder = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    settings = {
        "jax_compilation_cache_dir": str(folder / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0.2,
    }
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)  # for the commands that tests start


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """What earlier files left is frozen, so that collections need not look through it again."""
    from syntaxjax.training.compiled import make_room_for_programs

    gc.collect()
    gc.unfreeze()
    make_room_for_programs()
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--isolated", action="store_true", help="run only the tests marked isolated")
    parser.addoption("--tpu", action="store_true", help="with --isolated, also compile for TPUs")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        marks = {mark.name for mark in item.iter_markers()}
        asked = all(config.getoption(f"--{name}") for name in marks & {"slow", "tpu"})
        return asked and ("isolated" in marks) == config.getoption("--isolated")

    if config.getoption("--isolated") and [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise pytest.UsageError("--isolated needs a network of loopback alone: make test-isolated")
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
    # Slow files first, so that no worker is left alone with one at the end.
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)
