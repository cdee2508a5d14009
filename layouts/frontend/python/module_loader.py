"""Resolution of imports of the user's own modules, each loaded when one of its names is used."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from layouts.core.errors import LayoutError
from layouts.core.limits import MAX_INCLUDED_FILE_COUNT
from layouts.frontend.base_interpreter import BaseInterpreter
from layouts.frontend.interpreter.journal import WriteJournal
from layouts.frontend.interpreter.lazy_values import UNBOUND, Lazy, make_ready
from layouts.frontend.interpreter.scopes import NativeObject, Scope
from layouts.frontend.python.parser import parse_python

_EXTERNAL_PACKAGES = {"cutlass", "cuda", "torch", "numpy", "triton", *sys.stdlib_module_names}
_MODULE_CREATION_TIME = -(1 << 40)
_MAX_PARENT_DEPTH = 6  # a script often adds an ancestor directory to `sys.path`


@dataclass
class ModuleLoader:
    """Locates and interprets imported modules, and caches their `scopes` by path."""

    interpreter: BaseInterpreter
    read_file: Callable[[Path], str]
    search_directories: Sequence[Path]
    scopes: dict[Path, Scope] = field(default_factory=dict)

    def find_module(self, importer: str, level: int, name: str) -> Path | None:
        """Return the file of the module `name` or the directory of that package, or None.

        `level` is the number of leading dots of a relative import in the file `importer`.
        """
        importer_path, parts = Path(importer).absolute(), name.split(".") if name else []
        if level:
            roots = [*importer_path.parents][level - 1 : level]
        else:
            fallback_roots = [
                *self.search_directories,
                *[*importer_path.parents][1:_MAX_PARENT_DEPTH],
            ]
            roots = (
                [] if parts[0] in _EXTERNAL_PACKAGES else [importer_path.parent, *fallback_roots]
            )
        return next(
            filter(None, (_resolve_module_path(root.joinpath(*parts)) for root in roots)), None
        )

    def make_module_object(self, path: Path) -> Lazy:
        """Return an object for the module at `path`, which is loaded on the first member access."""

        def set_member(name: str, value: Lazy) -> None:
            self.interpreter.assign_variable(
                self.interpreter.get_target_variable(self.load_scope(path), name), value
            )

        return make_ready(
            NativeObject(
                (), get_member=lambda name: self.get_member(path, name), set_member=set_member
            )
        )

    def get_member(self, path: Path, name: str) -> Lazy:
        """Return the variable or submodule `name` of the module at `path`."""
        submodule = _resolve_module_path(path / name) if path.is_dir() else None
        init_file = path / "__init__.py"
        if submodule and not (
            init_file.is_file() and f"import {name}" in self.read_file(init_file)
        ):
            return self.make_module_object(submodule)
        variable = self.load_scope(path).variables.get(name)
        if (
            variable
            and variable.value is not UNBOUND
            and not getattr(variable.value, "is_resolving", False)
        ):
            return self.interpreter.read_variable(variable)
        if submodule:
            return self.make_module_object(submodule)
        return Lazy.from_outcome(LayoutError(f"{path.name} does not define {name}"))

    def load_scope(self, path: Path) -> Scope:
        """Return the global scope of the module at `path`, interpreting it on the first call.

        Its variables are dated before any branch or loop in which the first use occurs.
        """
        if path in self.scopes:
            return self.scopes[path]
        if len(self.scopes) >= MAX_INCLUDED_FILE_COUNT:
            raise LayoutError(f"the imports exceed the limit of {MAX_INCLUDED_FILE_COUNT} files")
        file, interpreter = path / "__init__.py" if path.is_dir() else path, self.interpreter
        try:
            statements = parse_python(self.read_file(file), str(file)) if file.is_file() else ()
        except LayoutError as error:
            raise error.replace_message(f"{file}: {error.message}") from None
        scope = self.scopes[path] = Scope((path.stem,), created_time=_MODULE_CREATION_TIME)
        saved_state = interpreter.journal, interpreter.is_untrusted
        interpreter.journal, interpreter.is_untrusted = (
            WriteJournal(time=_MODULE_CREATION_TIME),
            None,
        )
        try:
            interpreter.execute_in_frame(statements, scope)
        finally:
            interpreter.journal, interpreter.is_untrusted = saved_state
        return scope


def _resolve_module_path(path: Path) -> Path | None:
    """Return the module file or package directory for the suffixless `path`, or None."""
    file = path.with_name(f"{path.name}.py") if path.name else path
    if file.is_file() and not (path / "__init__.py").is_file():
        return file
    return path if path.is_dir() else None
