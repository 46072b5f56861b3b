"""No edit that changes what a component computes leaves its hash as it was."""

import linecache
import sys
from pathlib import Path

import pytest
from support import write

from syntaxjax.config.catalogue import load_reference
from syntaxjax.config.source_hash import is_same_code, source_hash
from syntaxjax.config.user_code import execute_file

COMPONENT = """
import syntaxjax
{top}

class Mine(syntaxjax.WeightedLoss):
    name = "mine"

    def terms(self, params, seen):
        {body}
"""
# The edit puts another number in place of VALUE, here or in the files beside the component.
BESIDE = {
    "helpers.py": "SCALE = VALUE",
    "indirect.py": "from helpers import SCALE",
    "lazy.py": "def __getattr__(name):\n    return VALUE",
    "package/__init__.py": "",
    "package/inner.py": "SCALE = VALUE",
    "package/outer.py": "def scale():\n    from . import inner\n    return inner.SCALE",
}
IN_ONE_FILE = [
    ("def scale(): return VALUE", "return globals()['scale']()"),
    ("SCALE = VALUE", "return eval('SCALE')"),
    ("SCALE = VALUE\nlook_up = eval", "return look_up('SCALE')"),
    ("import re\nWORD = re.compile('(?P<a>x)VALUE(?P<b>y)')", "return WORD.match(seen)"),
    ("import re\nmatch = re.compile('VALUE').match", "return match(seen)"),
    ("weight_of = {'a': VALUE}.get", "return weight_of(seen)"),
    ("def scale(): pass\nscale.by = VALUE", "return scale.by"),
    ("import jax\nscale = jax.jit(lambda: 0)\nscale.by = VALUE", "return getattr(scale, 'by')"),
]
EDITS = [
    *IN_ONE_FILE,
    ("import helpers\ndef read(module): return module.SCALE", "return read(helpers)"),
    ("import indirect", "return getattr(indirect, self.kind)"),
    ("import helpers\nMODULES = [helpers]", "return MODULES[0].SCALE"),
    ("import lazy", "return lazy.anything"),
    ("", "from package import inner; return inner.SCALE"),
    ("from package.outer import scale", "return scale()"),
    ("import importlib", "return importlib.import_module('helpers').SCALE"),
    ("import sys\nSCALE = VALUE", "return sys.modules[self.__module__].SCALE"),
    ("import re\nWORD = re.compile('x' * 300 + 'VALUE')", "return WORD.match(seen)"),
    ("import collections\nSEEN = collections.defaultdict(lambda: VALUE)", "return SEEN[0]"),
    ("import numpy\nf = numpy.frompyfunc(lambda x: x * VALUE, 1, 1)", "return f(seen)"),
    ("import pandas\nSMALL = pandas.Series([VALUEe-13])", "return SMALL[0]"),
    ("import itertools\nTURNS = itertools.cycle([VALUE])", "return next(TURNS)"),
    ("class Table(dict):\n    def scale(self): return VALUE\nT = Table()", "return T.scale()"),
    ("SCALE = VALUE\ndef made():\n    class A:\n        by = SCALE\n    return A", "return made()"),
    ("import numpy\nRANDOM = numpy.random.default_rng(VALUE)", "return RANDOM.normal()"),
    ("import numpy\nf = numpy.vectorize(abs)\nf.by = VALUE", "return f.by"),
]


def hash_in_folder(folder, source, value=2):
    for name, text in (BESIDE | {"idea.py": source}).items():
        write(folder / name, text.replace("VALUE", str(value)))
    try:
        return source_hash(execute_file(folder / "idea.py").Mine)
    finally:
        sys.path.remove(str(folder))
        for name in BESIDE:
            sys.modules.pop(name[:-3].replace("/", ".").removesuffix(".__init__"), None)


@pytest.mark.parametrize(("top", "body"), EDITS)
def test_an_edit_changes_the_hash_and_a_comment_or_a_move_does_not(tmp_path, top, body):
    source = COMPONENT.format(top=top, body=body)
    first = hash_in_folder(tmp_path / "first", source)
    assert hash_in_folder(tmp_path / "moved", f'"""About it."""\n# A remark.\n{source}') == first
    assert not is_same_code(first, hash_in_folder(tmp_path / "edited", source, value=3))


@pytest.mark.parametrize(("top", "body"), IN_ONE_FILE)
def test_in_a_notebook_an_edit_in_another_cell_changes_the_hash(top, body, monkeypatch):
    def run(value):
        scope = {"__name__": "__main__"}
        for cell in (top.replace("VALUE", str(value)), COMPONENT.format(top="", body=body)):
            name = f"<cell {hash(cell)}>"
            monkeypatch.setitem(linecache.cache, name, (0, None, cell.splitlines(True), name))
            exec(compile(cell, name, "exec"), scope)
        return source_hash(scope["Mine"].terms)

    assert run(2) == run(2) != run(3)


@pytest.mark.parametrize(
    ("top", "body"),
    [
        ("import helpers", "return helpers.SCALE"),
        ("import jax", "return getattr(jax.nn, self.kind)(seen)"),
        ("import jax\n@jax.jit\ndef f(x): return x", "import math; return f(math.pi)"),
        ("import logging\nlog = logging.getLogger('mine')", "log.info('On.')"),
        ("import dataclasses\n@dataclasses.dataclass\nclass A:\n    by: int = 2", "return A().by"),
        ("import typing\nclass A(typing.NamedTuple):\n    by: int = 2", "return A().by"),
        ("from flax import nnx\nclass A(nnx.Module):\n    def f(self): pass", "return A()"),
    ],
)
def test_ordinary_code_is_followed_so_the_rest_of_its_file_may_change(tmp_path, top, body):
    source = COMPONENT.format(top=top, body=body)
    with_design = source + "def get_study(): return {}"
    assert hash_in_folder(tmp_path / "a", source) == hash_in_folder(tmp_path / "b", with_design)


def test_the_examples_components_are_followed():
    components = load_reference(str(Path(__file__).parents[2] / "examples" / "own_idea.py"))
    assert components and not any("+" in source_hash(component) for component in components)
