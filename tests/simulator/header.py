"""What NVIDIA's own nvml.h says of the calls that the product makes."""

import inspect
import re
from functools import cache

import pynvml

from kubelet_plugin.host import nvml
from sandbox.nvidia.compiler import nvidia_headers

INCLUDES = [f"-isystem{header.parent}" for header in nvidia_headers()]
NVML_H = next(header for header in nvidia_headers() if header.name == "nvml.h").read_text(errors="replace")


def _symbols(name):
    """The library's functions that one of pynvml's looks up."""
    body = inspect.getsource(getattr(pynvml, name)).partition(f"def {name}")[2]
    own = set(re.findall(r'_nvmlGetFunctionPointer\("(\w+)"\)', body))
    return own or {symbol for called in re.findall(r"\b(nvml\w+)\(", body) for symbol in _symbols(called)}


@cache
def called_functions():
    names = re.findall(r'"(nvml[A-Z]\w+)"', inspect.getsource(nvml))
    return sorted({symbol for name in names for symbol in _symbols(name)})


def documented_errors(function):
    """The code of each error that the comment above its prototype names."""
    end = NVML_H.index(f"nvmlReturn_t DECLDIR {function}(")
    comment = NVML_H[NVML_H.rindex("/**", 0, end) : end]
    return {name: getattr(pynvml, name) for name in re.findall(r"NVML_ERROR_\w+", comment)}
