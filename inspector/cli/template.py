"""The `template` command, which has a subcommand for each kind of sheet."""

from __future__ import annotations

import click

from inspector.cli.options import make_format_option
from inspector.cli.output import make_command_context, print_report
from layouts.templates.catalog import TEMPLATES


@click.group()
def template() -> None:
    """Print a sheet with a tile's MMA, copies and shared layouts, and the checks that they pass."""


def _register_subcommand(name: str) -> None:
    """Add the subcommand for the template `name`, with an option for each of its fields."""
    description, fields, parse_fields = TEMPLATES[name]
    options: list[click.Parameter] = [
        click.Option(
            [f"--{field.name}"],
            default=field.default,
            metavar=field.metavar,
            help=field.description,
            show_default=True,
        )
        for field in fields
    ]

    @template.command(name, help=description, params=options)
    @make_format_option()
    @click.option("-o", "--output", "path", metavar="FILE", help="Write to FILE instead of stdout.")
    def print_sheet(output_format: str, path: str | None, **texts: str) -> None:
        build_sheet = parse_fields({key.replace("_", "-"): text for key, text in texts.items()})
        text = build_sheet(make_command_context())
        print_report(output_format, {"template": name, "sheet": text}, text.splitlines(), path)


for _name in TEMPLATES:
    _register_subcommand(_name)
