"""The command line: arguments in, one study called, a folder out. Heavy imports wait until a command runs."""

import atexit
import gc
import logging
import os
import sys
from typing import Annotated

import typer

import layerprobe as lp
from layerprobe.cli import cache, probing, questions, training
from layerprobe.cli.options import flattened
from layerprobe.errors import InputError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(cache.app, name="cache")
for command in (*probing.COMMANDS, *questions.COMMANDS, *training.COMMANDS):
    app.command()(flattened(command))


@app.callback(invoke_without_command=True)
def common(version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False) -> None:
    """At which layer does a language model know something, and can its confidence be trusted?"""
    if version:
        print(f"layerprobe {lp.__version__}")
        raise typer.Exit


def main() -> None:
    if not sys.stderr.isatty():  # a log file has no use for the bar that shows each weight loading
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("layerprobe").setLevel(logging.INFO)
    try:
        app()
    except InputError as error:
        sys.exit(f"Error: {error}")


def program() -> None:
    """:func:`main` in a process of its own. Collecting and freeing all that torch imports would take two seconds."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    succeeded = False

    @atexit.register  # first, so it runs last
    def leave() -> None:
        if succeeded:
            sys.stdout.flush()
            os._exit(0)

    try:
        main()
    except SystemExit as stopped:
        succeeded = not stopped.code
        raise
