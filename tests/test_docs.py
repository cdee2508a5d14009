"""Run the examples in the manual and check its links.

A `console` block holds commands and their output, in which `...` matches any text. A command must
exit with 0, unless its output ends with a status such as `[exit 1]`. A `cute` block is a sheet that
must pass. A `pycon` block is a doctest, and a `python` block is a file of tests.

A block whose first line is `# NAME.cute`, `# NAME.py` or `// NAME.h` is also written to that file
for later blocks.
"""

import doctest
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from inspector.cli.commands import MODULE_BY_COMMAND as CLI_COMMANDS
from inspector.tui.keys import SHEET_COMMANDS
from layouts.sheets.sheet import Sheet
from tests.support.cli_runner import run_cli_in_process
from tests.support.evaluation import REPOSITORY_ROOT
from tests.tools import operations_reference

PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
DOCTEST_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def run_command(command):
    """Run `command` in a shell, or in process if it is a simple `cute-inspect` call.

    The in-process call is several times faster.
    """
    program, *arguments = shlex.split(command.replace("\\\n", ""))
    if program == "cute-inspect" and not re.search(r"[|;&<>*$]", re.sub("'[^']*'", "", command)):
        return run_cli_in_process(*arguments, merge_stderr=True)
    path_override = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return subprocess.run(
        f"{command} 2>&1",
        shell=True,
        env=os.environ | path_override,
        stdout=subprocess.PIPE,
        encoding="utf-8",
    )


def run_console_block(block):
    for command, expected in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
        process = run_command(command)
        status_match = re.search(r"^\[exit (\d+)\]\n\Z", expected, re.M)
        assert process.returncode == (int(status_match[1]) if status_match else 0), command
        expected = expected[: status_match.start()] if status_match else expected
        assert doctest.OutputChecker().check_output(expected, process.stdout, DOCTEST_FLAGS), (
            process.stdout
        )


def run_cute_block(block):
    sheet = Sheet(block)
    for result in map(sheet.compute_result, range(len(sheet.statements))):
        assert not result.has_failed, result


def run_pycon_block(block):
    example = doctest.DocTestParser().get_doctest(block, {}, "docs", None, 0)
    failure_count, example_count = doctest.DocTestRunner(optionflags=DOCTEST_FLAGS).run(example)
    assert example_count and not failure_count


RUNNERS = {"console": run_console_block, "cute": run_cute_block, "pycon": run_pycon_block}
BLOCKS_BY_PAGE = {
    page.name: blocks
    for page in PAGES
    if (
        blocks := re.findall(
            r"^```(console|cute|pycon|python|cpp)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S
        )
    )
}


@pytest.mark.parametrize("page", BLOCKS_BY_PAGE)
def test_examples_run_as_documented(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(
        REPOSITORY_ROOT / "inspector" / "examples", "inspector/examples"
    )  # as in a checkout
    for language, block in BLOCKS_BY_PAGE[page]:
        if file_name_match := re.match(r"(?:#|//) (\w+\.(?:cute|py|h))\n", block):
            Path(file_name_match[1]).write_text(block)
        if language in ("python", "cpp"):
            assert file_name_match, "such a block is read by a later command, under its file name"
        else:
            RUNNERS[language](block)


def test_file_links_resolve():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([\w./-]+\.(?:md|png|ipynb))", page.read_text("utf-8"))
    ]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_heading_links_resolve():
    def collect_anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [
        (page.parent / file if file else page, anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", page.read_text("utf-8"))
    ]
    assert links
    assert [
        (page.name, anchor) for page, anchor in links if anchor not in collect_anchors(page)
    ] == []


def test_operations_reference_is_up_to_date():
    assert (
        operations_reference.OUTPUT_PATH.read_text(encoding="utf-8")
        == operations_reference.render_reference()
    ), "run `make reference`"


def test_every_command_and_key_is_documented():
    manual = "".join(
        (REPOSITORY_ROOT / "docs" / page).read_text("utf-8") for page in ("commands.md", "app.md")
    )
    expected_terms = [f"`{name}" for name in CLI_COMMANDS] + [
        f"`{command.key}`" if command.key else command.title for command in SHEET_COMMANDS
    ]
    assert [term for term in expected_terms if term not in manual] == []
