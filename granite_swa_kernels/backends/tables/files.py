"""Reads and writes tables."""

import json
import os
from pathlib import Path
from typing import Any

from ..declaration import CLASSES
from ..registry import choices

Entry = dict[str, Any]
Table = dict[str, Entry]
FORMAT = 1
MOST_BYTES = 2**20  # a table with every class has 8 KB


class UnusableTableError(ValueError):
    pass


def user_path(capability: int) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "granite_swa_kernels")
    return Path(os.environ.get("GRANITE_SWA_TUNED") or cache) / f"sm_{capability}.json"


def merged(base: Table, changes: Table) -> Table:
    return {name: base.get(name, {}) | changes.get(name, {}) for name in base | changes}


def read(path: Path) -> Table:
    classes: Table = _parsed(path)["classes"]
    return classes


def read_tuned(path: Path, capability: int) -> Table:
    """What `tune` saved, or nothing if there is no file. Only values that `tune` could have chosen are trusted."""
    try:
        saved = _parsed(path)
        if saved["format"] != FORMAT:
            raise UnusableTableError(f"it has format {saved['format']}, and this release reads format {FORMAT}")
        if (saved["capability"], saved["triton"]) != (capability, _triton()):
            made_for = f"sm_{saved['capability']} and Triton {saved['triton']}"
            raise UnusableTableError(f"it was made for {made_for}, and this is sm_{capability} and Triton {_triton()}")
        table: Table = {name: {} for name in saved["classes"] if name in CLASSES}
        for name, entry in saved["classes"].items():
            offered = choices(name, capability) if name in CLASSES else {}
            for key, value in entry.items():
                if value not in offered.get(key, ()):
                    raise UnusableTableError(f"this release does not offer {key:.80} = {value!s:.200} for {name:.80}")
                table[name][key] = offered[key][offered[key].index(value)]  # 64.0 equals 64, but would not compile
        return table
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except UnusableTableError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UnusableTableError(f"it is damaged ({type(error).__name__}: {error})") from error


def write(path: Path, table: Table, capability: int, device: str) -> None:
    """Replaces the file in one step. Each kernel's options take one line."""
    header = json.dumps({"format": FORMAT, "capability": capability, "device": device, "triton": _triton()})
    classes = ",\n".join(
        f'  "{name}": {{\n' + ",\n".join(f'    "{key}": {json.dumps(x)}' for key, x in sorted(entry.items())) + "\n  }"
        for name, entry in sorted(table.items())
    )
    temporary = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    temporary.write_text(f'{header[:-1]}, "classes": {{\n{classes}\n}}}}\n')
    temporary.replace(path)


def _parsed(path: Path) -> Any:
    with path.open("rb") as file:
        text = file.read(MOST_BYTES + 1)
    if len(text) > MOST_BYTES:
        raise UnusableTableError(f"it is larger than {MOST_BYTES} bytes, which no table is")
    try:
        return json.loads(text)
    except RecursionError as error:
        raise UnusableTableError("it is nested deeper than any table") from error


def _triton() -> str:
    import triton

    return str(triton.__version__)
