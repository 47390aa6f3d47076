"""Changes another library. Nothing else in this package does."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from pytest_vllm_guard.seams.notes import note_use
from pytest_vllm_guard.seams.rows import Seam, table
from pytest_vllm_guard.seams.targets import BrokenSeam, broken, resolve

ABSENT = object()


class _Unfit:
    """Refuses a module whose hook met a broken seam, as a second import would have no hook."""

    def __init__(self) -> None:
        self.errors: dict[str, BrokenSeam] = {}
        self.tell: Callable[[BrokenSeam], object] = lambda _: None
        """Libraries swallow the errors of imports, so this is told of each."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if error := self.errors.get(name):
            self.tell(error)
            raise error

    def guarding(self, hook: Callable[[ModuleType], object] | str) -> Callable[[ModuleType], None]:
        def guarded(module: ModuleType) -> None:
            try:
                (pkgutil.resolve_name(hook) if isinstance(hook, str) else hook)(module)
            except BrokenSeam as error:
                self.errors[module.__name__] = error
                sys.meta_path.insert(0, self)
                self.find_spec(module.__name__)

        return guarded


unfit_modules = _Unfit()


def patch(
    seam_id: str, make: Callable[[Any], Any], *, on: Any = None, name: str = ""
) -> contextlib.ExitStack[Any]:
    """Puts `make(original)` in the target's place. In a `with`, that lasts until its end.

    `on` is an instance or a subclass to change in place of the target's owner, and `name` chooses
    one of the row's `names`, or one that fits its `pattern`.
    """
    seam, undo = table()[seam_id], contextlib.ExitStack()
    assert seam.form == "patch"
    assert not name or name in seam.names or re.fullmatch(seam.pattern, name)
    owner, names = _owner_of(seam, [name] if name else seam.names, on)
    if owner is None and seam.is_required:
        raise broken(seam)
    for each in names:
        held = inspect.getattr_static(owner, each, None)
        if isinstance(held, staticmethod | classmethod):
            new = type(held)(make(held.__func__))
        else:
            new = make(getattr(owner, each))
        undo.callback(_restore, owner, each, getattr(owner, "__dict__", {}).get(each, ABSENT))
        setattr(owner, each, new)
        note_use(seam_id)
    return undo


def replace(seam_id: str, value: Any, **where: Any) -> contextlib.ExitStack[Any]:
    return patch(seam_id, lambda _: value, **where)


def around(seam_id: str, wrapper: Callable[..., Any], **where: Any) -> contextlib.ExitStack[Any]:
    """Each call of the target becomes `wrapper(original, *arguments, **options)`."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(original)(lambda *args, **kw: wrapper(original, *args, **kw))

    return patch(seam_id, wrap, **where)


def assign(seam_id: str, changes: Iterable[tuple[Any, str, Any]]) -> None:
    """Serves a row whose names are new to their owners, or known only at run time.

    A change is an owner, a name and a value. The value ABSENT deletes the name.
    """
    assert table()[seam_id].form == "patch"
    for change in changes:
        _restore(*change)
    note_use(seam_id)


def on_import(seam_id: str, hook: Callable[[ModuleType], object] | str) -> None:
    """Calls a function, or `module:function`, once the target's module has been imported."""
    import wrapt  # here, as it brings asyncio, and every run of pytest imports this module

    seam = table()[seam_id]
    modules = dict.fromkeys(place.partition(":")[0] for place in seam.places)

    def require_a_module(package: ModuleType) -> None:
        """A hook on a module that has moved would never fire."""
        if not any(_exists_in(package, module) for module in modules) and seam.is_required:
            raise broken(seam)

    package = next(iter(modules)).partition(".")[0]
    wrapt.register_post_import_hook(unfit_modules.guarding(require_a_module), package)
    for module in modules:
        wrapt.register_post_import_hook(unfit_modules.guarding(hook), module)


def _owner_of(seam: Seam, names: Sequence[str], on: Any) -> tuple[Any, Sequence[str]]:
    for place in seam.places:
        module, _, path = place.partition(":")
        above, _, last = (path, "", "") if names else path.rpartition(".")
        owner = resolve(f"{module}:{above}") if on is None else on
        if owner is not None and all(hasattr(owner, each) for each in names or [last]):
            return owner, names or [last]
    return None, ()


def _restore(owner: Any, name: str, held: Any) -> None:
    if held is ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, held)


def _exists_in(package: ModuleType, module: str) -> bool:
    """Importing the module to find out would import it too early."""
    *above, last = module.split(".")[1:] or [""]
    folders = [str(Path(folder, *above)) for folder in getattr(package, "__path__", ())]
    return not last or PathFinder.find_spec(last, folders) is not None
