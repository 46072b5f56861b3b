"""Components are found, declared and identified."""

import functools
import importlib
import pkgutil
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pandas
import pytest
from support import write

import syntaxjax
from syntaxjax.cli.main import main
from syntaxjax.config.catalogue import Catalogue, is_shipped
from syntaxjax.config.component import DEFINED
from syntaxjax.config.keys import all_fields
from syntaxjax.config.shipped import SHIPPED, shipped_class
from syntaxjax.config.source_hash import source_hash
from syntaxjax.config.user_code import code_as_loaded, execute_file

SORTS = ("family", "objective", "loss", "probe")


class Slotted:
    __slots__ = ("scale",)

    def __init__(self, scale):
        self.scale = scale


def reversing(scale):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, gradient: (-scale * gradient,))
    return same


LOSS = """
import syntaxjax

SCALE = 2


def scaled(x):
    return SCALE * x


class Mine(syntaxjax.WeightedLoss):
    '''About it.'''

    name = "mine"
    rank: int = syntaxjax.field(3, "Help.")

    def terms(self, params, seen):
        '''About this.'''
        return syntaxjax.LossTerm(scaled(seen.step), 1)


UNRELATED = 1
"""


def test_every_shipped_component_is_in_the_table_under_its_name():
    for module in pkgutil.walk_packages(syntaxjax.__path__, "syntaxjax."):
        if module.name != "syntaxjax.__main__":
            importlib.import_module(module.name)
    defined = {(each.component_type, each.name): each for each in DEFINED if is_shipped(each)}
    del defined["loss", "extra_loss"]  # `train` makes it from a function
    del defined["loss", "all_annotation"]  # `TrainingBatches` reads through it
    listed = {(sort, name): shipped_class(sort, name) for sort in SHIPPED for name in SHIPPED[sort]}
    assert defined == listed


def test_nothing_outside_a_components_file_tests_its_name():
    names = "|".join(name for sort in SORTS[:3] for name in SHIPPED[sort] if name != "step")
    test = re.compile(rf'(family|objective|name)\S* (==|!=|in|not in) \(?"({names})"')
    sources = Path(syntaxjax.__file__).parent.rglob("*.py")
    assert test.search('if model.family == "gpt2":')
    assert [path.name for path in sources if test.search(path.read_text())] == []


def test_help_lists_every_key_with_its_default_and_range(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert [key for key in all_fields() if f" {key} " not in text] == []
    assert "masking.rate = 0.15 The share of tokens to predict. Above 0 and at most 1." in text


@pytest.mark.parametrize(
    ("before", "after", "is_same"),
    [
        ("import syntaxjax\n", "# A remark.\n\nimport syntaxjax\n", True),
        ("About", "All about", True),
        ("Help.", "More help.", True),
        ("UNRELATED = 1", "UNRELATED = 2", True),
        ("SCALE = 2", "SCALE = 3", False),
        ("SCALE * x", "SCALE + x", False),
        ("seen.step), 1", "seen.step), 2", False),
    ],
)
def test_the_hash_follows_the_code_that_is_used(tmp_path, before, after, is_same):
    files = write(tmp_path / "a.py", LOSS), write(tmp_path / "b.py", LOSS.replace(before, after))
    first, second = (source_hash(execute_file(file).Mine) for file in files)
    assert (first == second) == is_same


@pytest.mark.parametrize(
    ("top", "body"),
    [
        ("import beside.sums\n", "return beside.sums.scaled(x)"),
        ("", "from beside.sums import SCALE\n    return SCALE * x"),
    ],
)
def test_the_hash_follows_the_modules_beside_the_file(tmp_path, top, body):
    hashes = []
    for scale in (2, 3):
        folder = tmp_path / str(scale)
        write(folder / "beside" / "sums.py", f"SCALE = {scale}\nscaled = lambda x: SCALE * x\n")
        file = write(folder / "a.py", top + LOSS.replace("return SCALE * x", body))
        hashes.append(source_hash(execute_file(file).Mine))
        del sys.modules["beside"], sys.modules["beside.sums"]
        sys.path.remove(str(folder))
    assert hashes[0] != hashes[1]


def test_a_cache_that_the_code_fills_does_not_change_its_hash(tmp_path):
    source = "SEEN = {}\n" + LOSS.replace("return SCALE * x", "return SEEN.setdefault(x, 2 * x)")
    first, second = (write(tmp_path / f"{name}.py", source) for name in "ab")
    (used,) = Catalogue(first).of_user(syntaxjax.Loss)
    execute_file(first).scaled(1)
    assert source_hash(used) == source_hash(execute_file(second).Mine)


@pytest.mark.parametrize(
    "made",
    [
        lambda value: lambda x: x * value,
        lambda value: lambda x, scale=value: x * scale,
        lambda value: functools.partial(np.multiply, value),
        lambda value: jax.jit(lambda x: x * value),
        lambda value: jax.vmap(lambda x: x * value),
        lambda value: functools.partial(np.dot, np.r_[np.zeros(5000), value, np.zeros(5000)]),
        lambda value: type("Scaler", (), {"scale": value})(),
        lambda value: jax.vmap(lambda x: x, in_axes=int(value)),
        lambda value: (jax.jit if value == 1 else jax.grad)(lambda x: x),
        lambda value: pandas.DataFrame({"weights": np.r_[np.zeros(500), value, np.zeros(500)]}),
        Slotted,
        reversing,
    ],
)
def test_the_hash_of_a_function_has_the_values_that_it_holds(made):
    assert source_hash(made(1.0)) == source_hash(made(1.0)) != source_hash(made(2.0))


def test_a_file_is_loaded_once_until_it_changes_and_not_again_within_a_study(tmp_path):
    file = write(tmp_path / "mine.py", LOSS)
    (first,) = Catalogue([file, f"{file}:Mine"]).of_user(syntaxjax.Loss)
    assert Catalogue(first).of_user(syntaxjax.Loss) == [first]
    with code_as_loaded():
        write(file, LOSS.replace("SCALE = 2", "SCALE = 3"))
        assert Catalogue(file).of_user(syntaxjax.Loss) == [first]
    assert Catalogue(file).of_user(syntaxjax.Loss) != [first]


def test_a_users_component_takes_the_place_of_a_shipped_one_of_its_name(tmp_path):
    file = write(tmp_path / "mine.py", LOSS.replace('"mine"', '"smoothing"'))
    config = syntaxjax.load_config("mlm:tiny", {"components": file, "smoothing.rank": "7"})
    assert Catalogue(config.components).find(syntaxjax.Loss, "smoothing").__name__ == "Mine"
    assert config.smoothing.rank == 7


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"components": "nowhere.py"}, "no such file"),
        ({"components": "no_such_package.idea"}, "cannot be imported"),
        ({"components": "json"}, "defines no component"),
        ({"mine.weight": 1}, "name its file with the key `components`"),
    ],
)
def test_a_component_that_is_not_found_is_named(keys, message):
    with pytest.raises(syntaxjax.UserError, match=message):
        syntaxjax.load_config("mlm:tiny", keys)
