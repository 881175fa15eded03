"""The `genz` command."""

import signal
import sys

from . import _native


def main() -> None:
    # Control never comes back to Python, so its handler would swallow Ctrl-C.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main([sys.executable, "-P", "-m", "genz"], sys.argv[1:]))


if __name__ == "__main__":
    main()
