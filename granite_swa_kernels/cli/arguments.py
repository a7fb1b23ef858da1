"""Types of command-line arguments."""

import argparse

from ..backends.problem import MAX_TOKENS


def seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"must be a positive number of seconds, got {text!r}")
    if float(text) >= 1e6:
        raise argparse.ArgumentTypeError(f"must be less than a million seconds, got {text!r}")
    return float(text)


def two_or_more(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 2, got {text!r}")
    if int(text) > MAX_TOKENS:
        raise argparse.ArgumentTypeError(f"may be at most {MAX_TOKENS}, got {text!r}")
    return int(text)
