"""The `device` and `atoms` commands."""

from __future__ import annotations

from typing import Any

import click

from inspector.cli.options import make_format_option
from inspector.cli.output import print_report
from layouts.atoms.registry import search_atoms
from layouts.hardware.devices import detect_gpus


def build_device_fields() -> dict[str, Any]:
    """Return the JSON fields that list the detected GPUs, or the reason why there are none."""
    detection = detect_gpus()
    gpus = [
        {
            "name": gpu.name,
            "compute_capability": gpu.capability_text,
            "architecture": gpu.architecture,
            "memory_bytes": gpu.memory_bytes,
            "multiprocessors": gpu.multiprocessor_count,
            "driver": gpu.driver_version,
            "visible": gpu.is_visible,
        }
        for gpu in detection.devices
    ]
    return {"gpus": gpus, "reason": detection.unavailable_reason or None}


@click.command()
@make_format_option()
def device(output_format: str) -> None:
    """List this machine's GPUs."""
    print_report(output_format, build_device_fields(), detect_gpus().format_lines())


@click.command()
@click.argument("words", nargs=-1)
@make_format_option()
def atoms(words: tuple[str, ...], output_format: str) -> None:
    """List the MMA, copy and shared-memory atoms that match WORDS."""
    entries, gpu = search_atoms(" ".join(words)), detect_gpus().default_device
    rows = [
        {
            "name": entry.name,
            "text": entry.sheet_text,
            "family": entry.family,
            "architecture": entry.architecture,
            "runs_here": entry.is_supported_on(gpu.capability) if gpu else None,
        }
        for entry in entries
    ]
    lines = [
        f"{'*' if row['runs_here'] else ' '} {row['text']:42}{row['architecture']:9}{row['family']}"
        for row in rows
    ]
    legend = (
        f"* runs on this {gpu.name}"
        if gpu
        else "no GPU detected, so no atom is marked as supported"
    )
    usage = "in a sheet, use NAME.A, .B or .C of an MMA, NAME.src or .dst of a copy"
    print_report(
        output_format,
        {"atoms": rows},
        [*lines, "", legend, usage] if lines else ["no atom matches"],
    )
