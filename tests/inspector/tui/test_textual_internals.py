"""Test that only `textual_internals` uses the private names of Textual."""

import ast
import re
from pathlib import Path

from textual.app import App
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, TextArea

import inspector.tui

PRIVATE_NAME = re.compile(r"_[a-z]\w*")


def test_other_modules_use_only_private_names_that_they_define():
    nodes = [
        node
        for path in Path(inspector.tui.__file__).parent.rglob("*.py")
        if path.stem != "textual_internals"
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
    ]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    defined |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    undefined = {node.attr for node in attributes} - defined - {"_replace"}  # of named tuples
    inherited = {
        name for base in (App, ModalScreen, Input, OptionList, TextArea) for name in dir(base)
    }
    assert not [*filter(PRIVATE_NAME.fullmatch, undefined | (defined & inherited))]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert not [module for module in modules if re.match(r"textual.*\._", module)]
