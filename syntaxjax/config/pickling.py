"""A user's components, pickled for another process or machine that may not have their files."""

import contextlib
import sys
import types
from collections.abc import Iterator

import cloudpickle

from syntaxjax.config.catalogue import (
    References,
    SentComponents,
    as_references,
    load_reference,
    reference_of,
    sent_components,
)
from syntaxjax.config.source_hash import source_hash
from syntaxjax.config.user_code import is_library, pinned_hashes
from syntaxjax.errors import UserError


def pickle_components(references: References) -> bytes:
    """The classes as they are now, with all of the user's own code that they use."""
    classes = {reference: load_reference(reference) for reference in as_references(references)}
    components = [component for defined in classes.values() for component in defined]
    contents = SentComponents(classes, {cls: reference_of(cls) for cls in components})
    hashes = {component: source_hash(component) for component in components}
    return pickle_with_user_code((contents, hashes))


def pickle_with_user_code(content: object) -> bytes:
    # Unless its module is registered, only a class's name is sent, for the other side to import.
    modules = _unregistered_user_modules()
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(content)
    except Exception as error:  # each kind of object refuses in its own way
        raise UserError(
            f"Your components cannot be sent to the workers: {error}. Open files and "
            "connections inside a method, and not at the top of the file."
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


@contextlib.contextmanager
def unpickled_components(pickled: bytes) -> Iterator[None]:
    """In here, the references that were pickled stand for the classes that came with them."""
    contents, hashes = cloudpickle.loads(pickled)
    contents_token, hashes_token = sent_components.set(contents), pinned_hashes.set(hashes)
    try:
        yield
    finally:
        sent_components.reset(contents_token)
        pinned_hashes.reset(hashes_token)


def _unregistered_user_modules() -> list[types.ModuleType]:
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = []
    for name, module in sys.modules.copy().items():
        file = getattr(module, "__dict__", {}).get("__file__")  # this wakes no lazy module
        is_users = file and not is_library(file) and not name.startswith("syntaxjax.")
        if is_users and module.__name__ == name and name not in registered:  # not under an alias
            modules.append(module)
    return modules
