"""ROCm's compiler and LLVM's tools. They need no GPU."""

import importlib.util
import os
import shutil

import xpu
from xpu.backends.hip import libraries


def tool(name):
    """ROCm's own comes first: an older LLVM reads neither its bitcode nor its instructions."""
    root = libraries.compiler().parents[1]
    folders = [root / "bin", root / "llvm" / "bin", os.environ["PATH"]]
    return shutil.which(name, path=os.pathsep.join(map(str, folders)))


def lack(*tools):
    """What is missing of hip-python, hiprtc and these tools, if anything is."""
    if importlib.util.find_spec("hip") is None:
        return "hip-python is not installed"
    try:
        return next((f"{name} cannot be found" for name in tools if not tool(name)), None)
    except xpu.Error as error:
        return str(error)
