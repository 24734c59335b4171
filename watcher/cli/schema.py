"""`watcher schema`: prints the config's JSON Schema."""

import argparse
import json

from watcher.config.schema import json_schema


def run(args: argparse.Namespace) -> int:
    print(json.dumps(json_schema(), indent=2))
    return 0
