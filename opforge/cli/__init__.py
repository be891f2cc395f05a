"""The `opforge` command. Each subcommand is imported when it is run, so that --help is quick."""

import errno
import warnings
from importlib import import_module
from typing import Any

import click

from opforge import __version__
from opforge.errors import ArgumentError, ArgumentTypeError, OpforgeError

_COMMANDS = {
    "list": ("catalog", "List operations."),
    "show": ("catalog", "Describe an operation, and say which configuration would run."),
    "generate": ("building", "Write stand-alone CUDA files."),
    "build": ("building", "Compile kernels into the cache."),
    "export": ("exporting", "Write operations as plain C, with no need of Python."),
    "check": ("building", "Compile and verify kernels with no GPU."),
    "profile": ("profiling", "Verify, then time, each configuration on each problem."),
    "tune": ("tuning", "Keep the fastest configurations for calls from Python."),
    "compare": ("results", "Compare two sweeps; fail if the second is slower."),
    "report": ("results", "Make an offline HTML page of results."),
    "self-test": ("self_test", "Check the collectives on this machine's GPUs."),
}


def notice(text: str) -> None:
    """One line on what was accepted, but is not taken as it was written."""
    click.echo(f"Note: {text}.", err=True)


class _Main(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS:
            return None
        return getattr(import_module(f"opforge.cli.{_COMMANDS[name][0]}"), f"{name.replace('-', '_')}_command")

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *where, **more: click.echo(f"Warning: {message}", err=True)
                return super().invoke(ctx)
        except (OpforgeError, OSError) as error:
            if isinstance(error, OSError) and error.errno == errno.EPIPE:
                raise
            failure = click.ClickException(str(error))
            failure.exit_code = 2 if isinstance(error, ArgumentError | ArgumentTypeError) else 1  # type: ignore[misc]
            raise failure from None
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(130)


@click.group(cls=_Main, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="opforge")
def main() -> None:
    """Generate, verify, time and tune CUDA kernels for the memory-bound steps around a GEMM."""
