"""All the checks of a machine, as one result."""

import importlib.metadata
import logging
import platform
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from syntaxjax.config.catalogue import Catalogue, References
from syntaxjax.corpus.datasets.prepare import prepare
from syntaxjax.corpus.readers.files import as_list
from syntaxjax.corpus.synthetic import write_synthetic
from syntaxjax.hardware.agreement import TOLERANCES, Agreement, agreement_of
from syntaxjax.hardware.trial_run import resuming_and_speed
from syntaxjax.models.families.base import Family
from syntaxjax.probes.results import Result
from syntaxjax.runs.setup import quiet
from syntaxjax.runs.train import versions
from syntaxjax.storage.records import plain
from syntaxjax.training.compiled import keep_compilations

log = logging.getLogger(__name__)


def check(*, families: Sequence[str] = (), components: References = ()) -> Result:
    """Tests this machine's devices against its CPU, with no data and no network.

    Args:
        families: Only these; by default all.
        components: Files with families of your own, to check those too.

    Returns:
        The devices and versions; each family's `agreement` with the CPU in float32; `resuming`;
        `speed`; and under `failed`, what was past its tolerance or raised an error.
    """
    catalogue = Catalogue(components)
    chosen = [catalogue.find(Family, name) for name in as_list(families)] or catalogue.all(Family)
    keep_compilations()
    failed: list[str] = []

    def attempt(name: str, work: Callable[[], Any]) -> Any:
        log.info("Checking %s.", name)
        try:
            with quiet():
                return work()
        except Exception as error:  # the other checks are still wanted in the report
            failed.append(f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:500]}")
            return None

    rows: list[Agreement] = []
    with tempfile.TemporaryDirectory() as scratch:
        folder, dataset = Path(scratch), f"{scratch}/dataset"
        with quiet():
            text = write_synthetic(folder, sentences=2000, pairs_per_paradigm=0).train
            prepare(text, dataset, vocab_size=512, workers=1)
        for family in chosen:
            attempt(family.name, lambda: rows.extend(agreement_of(family, dataset)))  # noqa: B023
        trial = attempt("resuming and speed", lambda: resuming_and_speed(dataset, folder)) or {}
    failed += [f"{row['family']} in {row['way']}" for row in rows if not row["passed"]]
    failed += ["resuming"] if trial and not trial["resuming"]["passed"] else []
    limits = {dtype: {"loss": a, "gradient": b} for dtype, (a, b) in TOLERANCES.items()}
    about = {"machine": _machine(), "versions": versions() | _plugins(), "tolerances": limits}
    return plain(about | {"agreement": rows, **trial, "failed": failed, "passed": not failed})


def _machine() -> dict[str, str | int]:
    device = jax.local_devices()[0]
    return {
        "platform": device.platform,
        "device": device.device_kind,
        "devices": jax.local_device_count(),
        "runtime": " ".join(device.client.platform_version.split()),
        "system": platform.platform(),
    }


def _plugins() -> dict[str, str]:
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    prefixes = "libtpu", "jax-cuda", "jax_cuda", "nvidia-cudnn", "nvidia_cudnn"
    return {name: installed[name] for name in sorted(installed) if name.startswith(prefixes)}
