"""The folders under a watched path, at any depth, with globs expanded and links followed."""

import os
from collections import deque
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Self

from watcher.files.names import SKIPPED
from watcher.model.paths import fixed_part, is_glob, parts_of
from watcher.scan.listing import Listing, Listings, Unlisted, join


class Tree:
    """Finds the folders in remembered listings, so that only a new folder costs a call."""

    def __init__(self, listings: Listings) -> None:
        self.roots: dict[str, int] = {}  # real paths, with their devices
        self.folders: dict[str, str] = {}  # real path: how it was reached
        self.lost: dict[str, str] = {}  # path: why it cannot be listed
        self.entrances: list[str] = []  # where a change may replace the whole tree
        self._listings = listings
        self._used: set[str] = set()
        # Links wait until real folders are done, so that a run goes by its own name if it can.
        self._links: deque[tuple[str, str]] = deque()

    def expanded(self, pattern: str) -> Self:
        if is_glob(pattern) and not os.path.lexists(pattern):
            for root, found_as in sorted(self._expand(pattern), key=lambda match: match[1]):
                self._add_root(root, found_as, must_exist=False)
            if not (self.roots or self.lost):
                self.lost[pattern] = "no folder matches"
        else:
            self._add_root(self._enter(pattern), pattern, must_exist=True)
            self.entrances += self.roots
        while self._links:
            self._follow(*self._links.popleft())
        self._listings.keep_only(self._used)
        self._used = set()
        return self

    def found_as(self, path: str) -> str:
        """Return how a searched folder was reached, or something inside one."""
        folder = path
        while folder not in self.folders:
            folder = os.path.dirname(folder)
        return self.folders[folder] + path[len(folder) :] if folder != path else self.folders[path]

    def _of(self, folder: str) -> Listing | Unlisted:
        self._used.add(folder)
        return self._listings.of(folder)

    def _target(self, path: str) -> str:
        self._used.add(path)
        return self._listings.target(path)

    def _enter(self, path: str) -> str:
        real = "/"
        for part in parts_of(path):
            self.entrances.append(join(real, part))
            real = os.path.normpath(self._target(join(real, part)))
        self.entrances.append(real)
        return real

    def _expand(self, pattern: str) -> Iterator[tuple[str, str]]:
        top = fixed_part(pattern)
        pending = [(self._enter(top), top, parts_of(pattern)[len(parts_of(top)) :])]
        while pending:
            folder, found_as, glob = pending.pop()
            if not glob:
                if os.path.basename(found_as) not in SKIPPED:
                    yield folder, found_as
            elif not is_glob(glob[0]):
                real = os.path.normpath(self._target(join(folder, glob[0])))
                pending.append((real, join(found_as, glob[0]), glob[1:]))
            elif isinstance(listing := self._of(folder), Unlisted):
                continue
            elif glob[0] == "**":
                pending.append((folder, found_as, glob[1:]))
                pending += [(join(folder, n), join(found_as, n), glob) for n in listing.folders]
            else:
                for name in (*listing.folders, *listing.checkpoints, *listing.links):
                    if glob[0] == "*" or fnmatchcase(name, glob[0]):
                        path = join(folder, name)
                        real = self._target(path) if name in listing.links else path
                        pending.append((real, join(found_as, name), glob[1:]))

    def _add_root(self, root: str, path: str, *, must_exist: bool) -> None:
        found_as = path
        if self._is_checkpoint(root):
            root = found_as = os.path.dirname(root)
        listing = self._of(root)
        if isinstance(listing, Unlisted):
            if must_exist or listing.is_folder:
                self.lost[path] = listing.reason
        elif root not in self.roots:
            self.roots[root] = listing.device
            self._walk(root, found_as)

    def _follow(self, link: str, found_as: str) -> None:
        real = self._target(link)
        leads_up = link.startswith(real.rstrip("/") + "/")
        skipped = os.path.basename(real) in SKIPPED or self._is_checkpoint(real)
        if leads_up or skipped:
            return
        if isinstance(listing := self._of(real), Listing) or listing.is_folder:
            self._walk(real, found_as)

    def _walk(self, top: str, top_found_as: str) -> None:
        pending = [(top, top_found_as)]
        while pending:
            folder, found_as = pending.pop()
            if folder in self.folders:
                continue
            listing = self._of(folder)
            if isinstance(listing, Unlisted):
                if not listing.absent:  # else removed since its parent was listed
                    self.lost[folder] = listing.reason
                continue
            self.folders[folder] = folder if found_as == folder else found_as
            if listing.folders or listing.links:
                at, via = folder.rstrip("/"), found_as.rstrip("/")
                pending += [(f"{at}/{name}", f"{via}/{name}") for name in listing.folders[::-1]]
                self._links.extend((f"{at}/{name}", f"{via}/{name}") for name in listing.links)

    def _is_checkpoint(self, path: str) -> bool:
        parent, _, name = path.rpartition("/")
        return self._listings.naming_at(parent).step_of(name) is not None
