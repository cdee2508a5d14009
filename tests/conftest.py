"""Pytest hooks and fixtures that apply to every test."""

import gc
import importlib.util
import os
import sys

import pytest

from layouts.core.errors import DslMissingError

gc.set_threshold(200_000)  # same threshold as the CLI
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_collection_finish():
    gc.freeze()  # modules and test data live until exit, so later collections can skip them


@pytest.fixture(autouse=True)
def isolated_user_directories(tmp_path, monkeypatch):
    """Give each test its own draft and cache directories. Only the grammar cache is shared."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "XDG_STATE_HOME"))
    monkeypatch.setenv(
        "XDG_CACHE_HOME", str(cache_home := tmp_path.with_name(f"{tmp_path.name}.cache"))
    )
    (cache_directory := cache_home / "cute-inspect").mkdir(parents=True)
    (cache_directory / "grammar").symlink_to(tmp_path.parent / "grammar")
    monkeypatch.delenv("NO_COLOR", raising=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skip a test that needs the DSL on macOS, which has no wheel. On Linux the test fails."""
    try:
        return (yield)
    except DslMissingError:
        is_wheel_unavailable = sys.platform == "darwin" and not importlib.util.find_spec("cutlass")
        if is_wheel_unavailable:
            pytest.skip("the CuTe DSL has no wheel for macOS")
        raise
