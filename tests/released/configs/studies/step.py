"""STEP (Lindemann et al., 2024) against its three baselines, on few-shot tasks.

The dataset needs UD trees and T5's tokenizer. `--tasks` holds the folders `conll2000` and
`styleptb`. At the paper's scale, set train.steps as configs/step.py says.
"""

from typing import Any

from syntaxjax.configs.studies import at_scale

# The paper's T5 is not trained further: one step at a rate of 0 leaves it as it was.
_UNTOUCHED = {"train.steps": 1, "optimizer.learning_rate": 0.0}
_TASKS = {
    "chunking": "conll2000",
    "passivisation": "styleptb",
    "verb_emphasis": "styleptb",
    "adjective_emphasis": "styleptb",
}


def _arms(size: str) -> dict[str, dict[str, Any]]:
    return {
        "t5": {"config": f"step:{size}_t5", **_UNTOUCHED},
        "dep_parse": {"config": f"step:{size}_dep_parse"},
        "simple_step": {"config": f"step:{size}_simple"},
        "step": {"config": f"step:{size}"},
    }


def get_study(scale: str = "laptop") -> dict[str, Any]:
    tasks = {name: {"task": name, "data": folder} for name, folder in _TASKS.items()}
    brief = {"epochs": 30, "scored_epochs": 1, "test_limit": 500}
    return at_scale(
        scale,
        "Does pre-training on syntactic transformations help T5 learn from 100 examples?",
        laptop={
            "overrides": {"train.steps": 400},
            "arms": _arms("small"),
            "finetune": {name: tasks[name] | brief for name in ("chunking", "passivisation")},
            "limit": 50,
        },
        paper={"arms": _arms("base"), "finetune": tasks, "limit": 1000},
    )
