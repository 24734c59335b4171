"""What an install brings must be what the source imports."""

import ast
import re
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]


def imported_modules():
    for file in (REPOSITORY / "watcher").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module:
                yield node.module


def normalised(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_every_dependency_is_imported():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    providers = packages_distributions()
    used = {
        normalised(distribution)
        for module in imported_modules()
        for distribution in providers.get(module.partition(".")[0], ())
    }
    assert set(map(normalised, project["dependencies"])) - used == set()
