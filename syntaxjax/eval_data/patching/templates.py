"""Templates in the format of CausalGym (Arora et al., 2024), and our own one for agreement."""

import collections
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any

from syntaxjax.errors import UserError
from syntaxjax.eval_data.patching.items import Item, PatchingTask, Prompt

_DRAWS = 2000
#: A variable or a stretch of fixed words, with the spaces before it.
_REGION = re.compile(r"(\s*)(?:\{([^{}]*)\}|([^{}]*[^{}\s]))")

# fmt: off
_NOUNS = [  # each has its plural in -s
    "boy", "girl", "king", "friend", "brother", "sister", "mother", "father", "student", "writer",
    "player", "leader", "worker", "driver", "soldier", "artist", "neighbor", "visitor", "dog",
    "cat", "bird", "horse",
]
_PLACES = [
    "house", "door", "car", "tree", "table", "window", "river", "road", "garden", "school", "wall",
    "bridge",
]
# fmt: on
#: Results are stored under the probes' versions, so raise those if this changes.
AGREEMENT = {
    "templates": ["The {subject} {preposition} the {noun}"],
    "label": "subject",
    "result_prepend_space": True,
    "labels": {"singular": ["is", "was"], "plural": ["are", "were"]},
    "variables": {
        "subject": {"singular": _NOUNS, "plural": [f"{noun}s" for noun in _NOUNS]},
        "preposition": ["near", "behind", "by", "beside", "at"],
        "noun": [*_PLACES, *(f"{place}s" for place in _PLACES)],
    },
}


def generate_task(name: str, template: Any, place: str) -> PatchingTask:
    """Different pairs, each followed by its reverse. They are the same in every call."""
    generator, pairs = random.Random(0), dict[frozenset[str], Item]()
    try:
        if len(template["templates"]) != 1:
            raise ValueError("templates must be a list of one text")
        regions = _REGION.findall(template["templates"][0])
        for _ in range(_DRAWS):
            base, source = _draw_pair(template, regions, generator)
            item = Item(f"{place}, {base.text!r}", base, source)
            pairs.setdefault(item.texts, item)
    except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{place} is not a template in CausalGym's format: {cause}.") from None
    items = [either for item in pairs.values() for either in (item, item.swapped())]
    names = [words or f"{{{variable}}}" for _, variable, words in regions]
    return PatchingTask(name, items, names)


def _draw_pair(
    template: Mapping[str, Any], regions: Sequence[tuple[str, str, str]], generator: random.Random
) -> list[Prompt]:
    """Two prompts of different types, which differ in the variables that `label` names.

    Variables such as `vp.verb` and `vp.object` take the same place in their lists, and so do the
    two next words.
    """
    label, labels = template["label"], template["labels"]
    deciding = {label} if isinstance(label, str) else set(label)
    if len(labels) < 2 or not deciding <= {variable for _, variable, _ in regions}:
        raise ValueError("it needs two labels, and its text the variable that `label` names")
    shared = collections.defaultdict[str, float](generator.random)
    of_next_word, prompts = generator.random(), []
    for type in generator.sample(list(labels), 2):
        texts = []
        for space, variable, words in regions:
            if variable in deciding:
                words = _pick(template["variables"][variable][type], generator.random())
            elif variable:
                words = _pick(template["variables"][variable], shared[variable.partition(".")[0]])
            texts.append(space + words)
        space = " " if template["result_prepend_space"] else ""
        prompts.append(Prompt.of(texts, space + _pick(labels[type], of_next_word), type))
    return prompts


def _pick(choices: Sequence[str], share: float) -> str:
    if not (isinstance(choices, list) and choices):
        raise ValueError(f"{choices!r:.40} should be a list of words")
    return choices[int(share * len(choices))]
