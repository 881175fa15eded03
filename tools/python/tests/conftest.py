import os
import signal
import subprocess
import sys
from pathlib import Path

import genz
import pytest


@pytest.fixture(autouse=True, scope="session")
def ctrl_c():
    """A shell starts a background job with SIGINT ignored, and a test that waits for it would then never end."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def examples():
    return Path(__file__).parents[3] / "examples"


@pytest.fixture
def command():
    """Runs the `genz` that was installed with the package."""

    def run(*words, status=0):
        words = [Path(sys.executable).with_name("genz"), *map(str, words)]
        done = subprocess.run(words, capture_output=True, text=True, timeout=240, check=False)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def namespaces():
    try:
        genz.run("barrier", topology="star:2")
    except genz.InputError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(params=["sim", "veth"])
def driver(request):
    if request.param != "sim":
        request.getfixturevalue("namespaces")
    return request.param
