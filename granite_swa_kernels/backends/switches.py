"""`GRANITE_SWA_DISABLE`: what the user has switched off. It is read when a call is planned, not on every call."""

import os

VARIABLE = "GRANITE_SWA_DISABLE"
DEPENDENT_LAUNCH, DIRECT_LAUNCH = "dependent_launch", "direct_launch"


def disabled() -> frozenset[str]:
    """Names of backends that `auto` must not take, and of the ways of launching above."""
    from .registry import DECLARED  # the backends import this module

    words = frozenset(filter(None, map(str.strip, os.environ.get(VARIABLE, "").split(","))))
    known = *DECLARED, DEPENDENT_LAUNCH, DIRECT_LAUNCH
    if unknown := sorted(words.difference(known)):
        raise ValueError(f"{VARIABLE} holds {unknown[0]!r:.80}. It takes these, between commas: {', '.join(known)}")
    return words
