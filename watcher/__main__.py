"""The entry point. Any Python 3 must get as far as being told that it is too old."""

import sys

OLDEST = (3, 11)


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
    from watcher.cli.main import main as run_command

    return run_command()


if __name__ == "__main__":
    sys.exit(main())
