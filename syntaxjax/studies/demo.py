"""The smallest study that shows what trees change: two arms of `hierarchy:laptop`."""

from syntaxjax.errors import require_positive
from syntaxjax.probes.results import Result
from syntaxjax.storage.paths import PathLike
from syntaxjax.studies.device_slots import slots_of_this_machine
from syntaxjax.studies.running import study

#: With less centre-embedding than the study's, the baseline keeps the linear rule for longer.
_DESIGN = "hierarchy:laptop,centre_embedded=0.02"
_ARMS = ("baseline", "tree_planting")
#: Six find a difference of 1.5 standard deviations 83% of the time. These follow the study's.
_SEEDS = range(12, 18)
_MOST_PROCESSES = 4  # each compiles for itself, so more would gain little


def demo(out: PathLike, *, steps: int | None = None) -> Result:
    """Trains tiny models to form questions, with and without trees, and tests which rule they use.

    The generated text fits two rules: to front the first auxiliary, or that of the main clause.
    It returns what `study` returns.

    Args:
        out: A new folder, or an earlier demo's.
        steps: The length of each run; by default the design's.
    """
    require_positive(steps=steps)
    platform, (machine,) = slots_of_this_machine(1)
    return study(
        _DESIGN,
        out,
        overrides={"train.steps": steps} if steps else {},
        arms=_ARMS,
        seeds=list(_SEEDS),
        parallel=min(len(machine.cores), _MOST_PROCESSES) if platform == "cpu" else 1,
    )
