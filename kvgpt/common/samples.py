"""Texts of a few kinds that every installation has, for when the user gives none."""

import importlib.metadata
import inspect
import re


def prose() -> str:
    """Python's language reference, as `help` shows it, without its code and its line breaks."""
    from pydoc_data.topics import topics

    paragraphs = (x for name in sorted(topics) for x in topics[name].split("\n\n"))
    plain = (x for x in paragraphs if len(x) > 200 and not re.search(r"^\s|::=|>>>|--|==", x, re.M))
    return "\n\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in plain))


def code() -> str:
    import argparse
    import difflib
    import tarfile

    return "\n".join(map(inspect.getsource, (argparse, difflib, tarfile)))


def legal() -> str:
    """The licences that come with PyTorch."""
    files = importlib.metadata.files("torch") or []
    licences = [x for x in files if "dist-info" in x.parts[0] and x.name.startswith("LICENSE")]
    return "\n\n".join(file.read_text("utf-8") for file in licences)
