"""The entry point. Any Python 3 must get as far as being told that it is too old."""

import gc
import sys

OLDEST = (3, 11)
_ALLOCATIONS_PER_COLLECTION = 50_000  # imports and histories make many objects, and few cycles


def main() -> int:
    if sys.version_info[:2] < OLDEST:
        sys.stderr.write(
            f"watcher needs Python 3.11 or later, and this is {sys.version.split()[0]}."
            " Install it apart from your training environment, as with"
            " `pipx install --python python3.11 .`; `watcher run` can then train on 3.9 or later.\n"
        )
        return 2
    if sys.platform == "win32":  # where not even the imports work
        sys.stderr.write("watcher needs Linux. On Windows, run it under WSL.\n")
        return 2
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    from watcher.cli.main import main as run_command

    code = run_command()
    gc.freeze()  # or Python would search every object for cycles as it exits
    return code


if __name__ == "__main__":
    sys.exit(main())
