"""What a bug report should say about a machine, and what it must not."""

import getpass
import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from plugformer.training.devices.hardware import Hardware

FOLDERS = re.compile(r"(?:(?<![\w.:/\\])|(?<=\s-\w))(?:[A-Za-z]:|~|\\)?(?:[/\\]+[^\s/\\'\"]+)*[/\\]+(?=[^\s/\\'\"])")
"""All of an absolute path but its last name, also where a compiler's flag is joined to it."""


def facts(hardware: Hardware) -> dict[str, str]:
    found = {
        "plugformer": _version("plugformer"),
        "torch": str(torch.__version__),
        "CUDA": torch.version.cuda or (f"ROCm {torch.version.hip}" if torch.version.hip else "none"),
        "cuDNN": _cudnn(),
        "Triton": _version("triton", "triton-windows", "pytorch-triton", "pytorch-triton-rocm"),
        "OS": f"{platform.system()} {platform.release()} {platform.machine()}",
        "Python": platform.python_version(),
    }
    if hardware.cuda:
        card = torch.cuda.get_device_properties(hardware.device)
        found |= {"Device": card.name, "Capability": f"{card.major}.{card.minor}"}
    else:
        found |= {
            "Device": f"CPU, {torch.get_num_threads()} threads",
            "Capability": torch.backends.cpu.get_cpu_capability(),
        }
    return found | {"Memory": "unknown" if (memory := hardware.memory) is None else f"{memory / 2**30:.1f} GiB"}


def anonymous(text: str) -> str:
    """Without folders, or the names of the user and the host, which a compiler's errors are full of."""
    names = [platform.node()]
    with suppress(OSError, KeyError, RuntimeError):  # a container's user may have no name and no home
        if len(home := str(Path.home())) > 1:
            text = text.replace(home, "~")  # first, since it may have spaces in it
        names.append(getpass.getuser())
    text = FOLDERS.sub("", text)
    for name in filter(None, names):
        text = re.sub(rf"(?<![a-zA-Z0-9]){re.escape(name)}(?![a-zA-Z0-9])", "NAME", text)
    return text


def _version(*packages: str) -> str:
    for package in packages:
        with suppress(PackageNotFoundError):
            return version(package)
    return "none"


def _cudnn() -> str:
    try:
        return str(torch.backends.cudnn.version() or "none")
    except RuntimeError as error:  # the library that was found is not the one that torch was built for
        return anonymous(" ".join(str(error).split()))
