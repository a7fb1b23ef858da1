"""What a command runs on: the device and the versions."""

import platform
from importlib import metadata

import torch

from .. import __version__
from ..backends import cuda, device, switches
from ..backends.declaration import UnusableError
from ..backends.tables import files

NOT_TIMED = "not timed, since the device is simulated"


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def simulated() -> bool:
    """Whether the CUDA device is the tests' simulator. No time taken on it may be shown or stored."""
    return torch.cuda.is_available() and torch.cuda.get_device_name().startswith("Simulated")


def describe_device(where: torch.device) -> str:
    if where.type != "cuda":
        return f"CPU ({platform.machine()}), torch threads: {torch.get_num_threads()}"
    gpu = torch.cuda.get_device_properties(where)
    return f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs, {gpu.total_memory >> 30} GiB)"


def facts() -> dict[str, str]:
    """Raises ValueError if `GRANITE_SWA_DISABLE` holds an unknown word."""
    found = {
        "granite_swa_kernels": __version__,
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "CUDA": torch.version.cuda or "not in this build of torch",
        "triton": _version("triton"),
        "transformers": _version("transformers"),
        "CUDA extension": _extension(),
        "device": describe_device(default_device()),
    }
    if torch.cuda.is_available() and torch.version.cuda:
        major, rest = divmod(device.driver_version(), 1000)
        found |= {"driver": f"for CUDA {major}.{rest // 10}", "tuned table": _tuned_table()}
    if disabled := switches.disabled():
        found[switches.VARIABLE] = ",".join(sorted(disabled))
    return found


def _extension() -> str:
    try:
        cuda.extension()
    except UnusableError as error:
        return str(error).removeprefix("the CUDA extension is ")
    return "loads"


def _tuned_table() -> str:
    major, minor = torch.cuda.get_device_capability()
    capability = 10 * major + minor
    try:
        return ", ".join(files.read_tuned(files.user_path(capability), capability)) or "none"
    except (files.UnusableTableError, ImportError) as error:
        return f"ignored: {error}"


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"
