"""Our own exceptions, and how to put any other in one line."""

import re


class UserError(ValueError):
    """Its message gives the cause and the remedy. The command line prints it and exits with 2."""


class PeekError(NotImplementedError):
    """A replay could not follow a step that depends on what its tensors hold."""

    def __init__(self) -> None:
        super().__init__("the step moves a value into Python or out of it, as .item() does")


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def root_cause(error: BaseException) -> str:
    """What really went wrong. Compilers wrap it in other errors, and in pages of output."""
    while inner := getattr(error, "inner_exception", None) or error.__cause__:
        error = inner
    if message := getattr(error, "error_message", None):  # Triton puts the source code first
        return str(message).splitlines()[0]
    later_lines = str(error).strip().splitlines()[1:]
    telling = [line.strip() for line in later_lines if re.search(r"rror ?:|Explanation:", line)]
    return ": ".join([first_line(error).rstrip(".:"), *telling[:1]])[:400]
