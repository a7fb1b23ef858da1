"""Python imports this as it starts, in every process under `python -m cudasim`."""

from cudasim import imports

imports.install()
