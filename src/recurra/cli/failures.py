"""Errors as one line, in the terms of the command."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from recurra.cli.output import printable
from recurra.errors import ChoiceError, RecurraError

_INTERRUPTED = 130  # What shells report for SIGINT.
_ADVICE = re.compile(r"(?<=ass )(\w+)='(\w+)'")  # As in: Pass merge_mode='concat'.


class OneLineGroup(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _in_one_line():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _in_one_line():
            return super().invoke(ctx)


def argument(keyword: str, value: object) -> str:
    """What passes one of `load`'s keywords, ready to paste into a shell."""
    if keyword in ("name", "dialect"):
        return f"--{keyword} {_quoted(str(value))}"
    return f"--set {_quoted(f'{keyword}={value}')}"


def _quoted(text: str) -> str:
    """`shlex` makes a tuple that holds text hard to read."""
    return f'"{text}"' if "'" in text and not re.search(r'["$`!\\]', text) else shlex.quote(text)


def alternatives(error: ChoiceError) -> str:
    return " or ".join(argument(error.keyword, each) for each in error.choices)


def is_from_onnx_runtime(error: Exception) -> bool:
    """Its errors share no base class, and naming them would import it."""
    return type(error).__module__.startswith("onnxruntime") or "[ONNXRuntimeError]" in str(error)


def explained(error: Exception) -> str | None:
    """None for a fault of Recurra's own, whose traceback is worth having."""
    if isinstance(error, ChoiceError):
        return f"{error.cause}. Pass {alternatives(error)}."
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename2 or error.filename}: {error.strerror}."
    if isinstance(error, MemoryError):
        return f"out of memory. {error}"
    if isinstance(error, RecurraError | OSError | ModuleNotFoundError):
        message = re.sub(r"input_feed\['(.*?)'\]", r"\1", str(error))
        return _ADVICE.sub(lambda match: argument(*match.groups()), message)
    if is_from_onnx_runtime(error):
        return "ONNX Runtime: " + str(error).removeprefix("[ONNXRuntimeError] : ")
    return None


@contextmanager
def _in_one_line() -> Iterator[None]:
    try:
        yield
    except (BrokenPipeError, click.exceptions.NoArgsIsHelpError):
        raise  # click ends quietly for the one, and prints the help for the other.
    except click.UsageError as error:
        raise _failure(error.format_message(), error.exit_code) from None
    except KeyboardInterrupt:
        raise _failure("interrupted.", _INTERRUPTED) from None
    except Exception as error:
        if (message := explained(error)) is None:
            raise
        raise _failure(message, 1) from None


def _failure(message: str, status: int) -> click.exceptions.Exit:
    click.echo(f"Error: {printable(' '.join(message.split()))}", err=True)
    return click.exceptions.Exit(status)
