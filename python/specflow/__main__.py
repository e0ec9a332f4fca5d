"""The `specflow` command."""

import signal
import sys

from . import _native


def main() -> None:
    # Python's own handler would hold a Ctrl-C back until the command had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main(["specflow", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
