"""Every Python that the job starts runs this, so its syntax must suit any of them."""

import os
import sys

if sys.version_info >= (3, 9):  # noqa: UP036
    try:
        __import__("_watcher_job.import_hook")
        __import__("_watcher_job.written").written.start()
    except Exception:
        pass

# Python imports one `sitecustomize`, so step aside for the one that this has hidden.
_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [_entry for _entry in sys.path if os.path.abspath(_entry) != _folder]
_itself = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as _error:
    if getattr(_error, "name", "sitecustomize") != "sitecustomize":
        raise
    sys.modules["sitecustomize"] = _itself
