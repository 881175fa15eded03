"""What `import torch` calls, so that a script on a fabric need not import `genz.torch` itself."""

import importlib
import os


def register() -> None:
    if "GENZ_SOCKET" in os.environ:
        importlib.import_module("genz.torch")
