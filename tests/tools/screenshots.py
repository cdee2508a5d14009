"""Regenerate screenshots/ from the running app: `make screenshots`."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import layouts
from inspector.files import EXAMPLES
from inspector.tui.app import InspectorApp
from inspector.tui.open_requests import OpenAuditRequest, OpenSourceRequest
from layouts.hardware.devices import detect_gpus
from tests.support.tui_driver import go_to_line, press_keys, run_sheet_app, wait_until_idle

OUTPUT_DIRECTORY = Path(__file__).parents[2] / "screenshots"
WIDE, MEDIUM, SMALL = (190, 38), (120, 40), (80, 24)
DARK, LIGHT = "textual-dark", "textual-light"
Z_ORDER = "z = ((128,2,2,2),(128,2,2,2)):((128,32768,131072,524288),(1,16384,65536,262144))"
COMPOSITION = "R = composition((6,2):(8,2), (4,3):(3,1))"
# name: (example name or sheet text, terminal size, theme, prefix of the line to select, keys)
SHEET_SCENES = {
    "tutorial": ("tutorial", MEDIUM, DARK, "tiled =", ["tab", "down", "l", "l"]),
    "mismatch": ("tutorial", SMALL, LIGHT, 'check "Naive', ["f3"]),
    "algebra": ("algebra", MEDIUM, DARK, "tiles =", ["tab", "down", *"lll"]),
    "owners": ("gemm_smem", WIDE, LIGHT, "who =", ["tab", "down", "l"]),
    "thread": ("threads", WIDE, DARK, "tCsC =", []),
    "banks": ("gemm_smem", WIDE, DARK, "reads =", []),
    "launch_order": ("launch_order", WIDE, DARK, "panels =", []),
    "side_by_side": ("conversions", (200, 44), DARK, "acc ", ["f12", "down", "f3"]),
    "derivation": (COMPOSITION, MEDIUM, DARK, "R =", ["f5", "f4", "down", "right"]),
    "selection": ("algebra", MEDIUM, LIGHT, "tiles =", ["tab", "down", *"lll", "T"]),
    "overview": (Z_ORDER, WIDE, DARK, "z", ["f9"]),
}
AUDIT_SCENES = {
    "audit": ("transpose", (170, 40), DARK, []),
    "race": ("race", (170, 34), DARK, []),
    "claim": ("mapping", (170, 34), LIGHT, []),
    "timeline": ("hang", (170, 34), DARK, ["f8"]),
}
KERNEL_PATH = Path(__file__).parents[1] / "data" / "source" / "copy.cu"
LDMATRIX_SHEET = 'sA = (128,64):(64,1)\nreads = banks(sA, f16, op="ldmatrix")'
GPU_SCENES = {"measured": (LDMATRIX_SHEET, (120, 32), DARK, "reads =", ["f8"])}


async def capture_sheet(source, size, theme, line_prefix, keys):
    """Return an SVG screenshot of `source`, which is an example's name or a sheet's text."""
    example = EXAMPLES / f"{source}.cute"
    text = example.read_text(encoding="utf-8") if source.isidentifier() else source
    async with run_sheet_app(text, size=size) as pilot:
        pilot.app.theme = theme
        await go_to_line(pilot, line_prefix)
        await press_keys(pilot, *keys)
        pilot.app.clear_notifications()
        await wait_until_idle(pilot)
        return pilot.app.export_screenshot()


async def capture_kernel():
    request = OpenSourceRequest(str(KERNEL_PATH), "wide", {"threadIdx.x": "37"})
    async with InspectorApp(request).run_test(size=(190, 34)) as pilot:
        await wait_until_idle(pilot)
        await go_to_line(pilot, "  Tensor from")
        return pilot.app.export_screenshot()


async def capture_audit(example, size, theme, keys):
    audit = layouts.audit(EXAMPLES / f"{example}.py")
    async with InspectorApp(OpenAuditRequest(audit)).run_test(size=size) as pilot:
        pilot.app.theme = theme
        await wait_until_idle(pilot)
        await press_keys(pilot, *keys)
        return pilot.app.export_screenshot()


def capture_notebook(work_directory):
    """Write a Chromium screenshot of two examples from docs/notebook.ipynb."""
    import nbconvert
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(OUTPUT_DIRECTORY.parent / "docs" / "notebook.ipynb", as_version=4)
    NotebookClient(notebook).execute()
    notebook.cells = notebook.cells[4:8]
    html, _ = nbconvert.HTMLExporter().from_notebook_node(notebook)
    (path := Path(work_directory, "page.html")).write_text(
        re.sub('<script src="http.*?>', "<script>", html)
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=1300,960"
    flags += " --no-sandbox" * (os.geteuid() == 0)  # Chromium does not start as root without it
    path_flags = [
        f"--user-data-dir={work_directory}/chromium",
        f"--screenshot={OUTPUT_DIRECTORY / 'notebook.png'}",
    ]
    subprocess.run(
        ["chromium", *flags.split(), *path_flags, path.as_uri()], check=True, capture_output=True
    )


def save_png(svg, path):
    import resvg_py

    svg = svg.replace("Fira Code", "DejaVu Sans Mono").replace("arial", "DejaVu Sans")
    path.write_bytes(bytes(resvg_py.svg_to_bytes(svg_string=svg)))


def main(names):
    """Regenerate the screenshots in `names`, or all if it is empty.

    By default, a screenshot that needs a GPU or Chromium is left unchanged if that is unavailable.
    """
    scenes = SHEET_SCENES | (GPU_SCENES if detect_gpus().devices else {})
    capture_by_name = {"kernel": capture_kernel} | {
        name: partial(capture_audit, *arguments) for name, arguments in AUDIT_SCENES.items()
    }
    with tempfile.TemporaryDirectory() as state_directory:
        os.environ["XDG_STATE_HOME"] = state_directory
        for name in names or [
            *scenes,
            *capture_by_name,
            *["notebook"] * bool(shutil.which("chromium")),
        ]:
            if name == "notebook":
                capture_notebook(state_directory)
            else:
                coroutine = (
                    capture_by_name[name]()
                    if name in capture_by_name
                    else capture_sheet(*scenes[name])
                )
                save_png(asyncio.run(coroutine), OUTPUT_DIRECTORY / f"{name}.png")
            print(f"screenshots/{name}.png")


if __name__ == "__main__":
    main(sys.argv[1:])
