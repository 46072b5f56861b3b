"""The smallest study that shows what trees change: a part of `hierarchy:laptop`."""

from syntaxjax.errors import require_positive
from syntaxjax.probes.results import Result
from syntaxjax.storage.paths import PathLike
from syntaxjax.studies.device_slots import slots_of_this_machine
from syntaxjax.studies.running import study

_ARMS = ("baseline", "tree_planting")
_SEEDS = 6
_MOST_PROCESSES = 4  # each compiles for itself, so more would gain little


def demo(out: PathLike, *, steps: int | None = None) -> Result:
    """Trains tiny models to form questions, with and without trees, and tests which rule they use.

    The generated text fits two rules: to front the first auxiliary, or that of the main clause.
    It returns what `study` returns. The whole of `hierarchy:laptop` can go on in the same folder.

    Args:
        out: A new folder, or an earlier demo's.
        steps: The length of each run; by default the design's.
    """
    require_positive(steps=steps)
    platform, (machine,) = slots_of_this_machine(1)
    return study(
        "hierarchy:laptop",
        out,
        overrides={"train.steps": steps} if steps else {},
        arms=_ARMS,
        seeds=list(range(_SEEDS)),
        parallel=min(len(machine.cores), _MOST_PROCESSES) if platform == "cpu" else 1,
    )
