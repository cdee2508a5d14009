"""Modules loaded at startup. `make lint` checks the dependencies between packages."""

import importlib.util
import subprocess
import sys


def list_imported_modules(*arguments):
    """Return the names of the modules that `python` imports when run with `arguments`."""
    command = [sys.executable, "-v", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.split("'")[1] for line in log.splitlines() if line.startswith("import '")}


def assert_not_imported(modules, *names):
    """Assert that `modules` has none of `names`, each of which must be an existing module.

    A submodule is covered by its package's name, since importing it imports the package.
    """
    assert [name for name in names if not importlib.util.find_spec(name)] == [], "no such module"
    assert modules.isdisjoint(names), modules.intersection(names)


def test_basic_layout_imports_neither_dsl_nor_tui():
    modules = list_imported_modules("-c", "import layouts; layouts.evaluate('(4,8):(8,1)').table()")
    assert "numpy" in modules
    assert_not_imported(modules, "textual", "rich", "pynvml", "inspector", "layouts.algebra.engine")
    if sys.platform != "darwin":  # the DSL has no wheel for macOS
        assert_not_imported(modules, "cutlass")


def test_show_of_basic_layout_imports_neither_atoms_nor_frontend():
    modules = list_imported_modules("-m", "inspector", "show", "(4,8):(8,1)")
    assert "layouts.core.layout" in modules
    assert_not_imported(modules, "layouts.atoms.registry", "layouts.frontend.ast", "lark")


def test_app_startup_imports_neither_frontend_nor_recorders():
    modules = list_imported_modules("-c", "import inspector.cli.tui, inspector.tui.app")
    assert "inspector.tui.widgets.grid" in modules
    assert_not_imported(
        modules,
        "layouts.kernels",
        "layouts.triton",
        "layouts.frontend.program_scan",
        "layouts.descriptors",
        "lark",
    )
