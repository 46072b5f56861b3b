"""A user's components, packed for another process or machine that may not have their files."""

import contextlib
import sys
from collections.abc import Iterator

import cloudpickle

from syntaxjax.config.catalogue import (
    Received,
    References,
    as_references,
    load_reference,
    received,
    reference_of,
)
from syntaxjax.config.source_hash import source_hash
from syntaxjax.config.user_code import is_library, pinned_hashes
from syntaxjax.errors import UserError


def pack(references: References) -> bytes:
    """The classes as they are now, with all of the user's own code that they use."""
    classes = {each: load_reference(each) for each in as_references(references)}
    every = [component for found in classes.values() for component in found]
    contents = Received(classes, {each: reference_of(each) for each in every})
    hashes = {each: source_hash(each) for each in every}
    with _by_value():
        try:
            return cloudpickle.dumps((contents, hashes))
        except Exception as error:  # each kind of object refuses in its own way
            raise UserError(
                f"Your components cannot be sent to the workers: {error}. Open files and "
                "connections inside a method, and not at the top of the file."
            ) from None


@contextlib.contextmanager
def unpacked(parcel: bytes) -> Iterator[None]:
    """In here, the references that were packed stand for the classes that came with them."""
    contents, hashes = cloudpickle.loads(parcel)
    tokens = received.set(contents), pinned_hashes.set(hashes)
    try:
        yield
    finally:
        received.reset(tokens[0])
        pinned_hashes.reset(tokens[1])


@contextlib.contextmanager
def _by_value() -> Iterator[None]:
    """Otherwise only a class's name is sent, for the other side to import."""
    files = {
        name: getattr(each, "__dict__", {}).get("__file__") for name, each in [*sys.modules.items()]
    }
    own = {name for name, file in files.items() if file and not is_library(file)}
    own = {
        name
        for name in own
        if not name.startswith("syntaxjax.") and sys.modules[name].__name__ == name
    }
    modules = [sys.modules[name] for name in own - cloudpickle.list_registry_pickle_by_value()]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
