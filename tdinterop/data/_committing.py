"""Taking shards into a folder's index, while other writers may do the same."""

from __future__ import annotations

import contextlib
import errno
import itertools
import random
import secrets
import time
from collections.abc import Iterator

import torch.distributed as dist

from tdinterop._errors import ArgumentError, BatchError, warn
from tdinterop._torch_private import default_store
from tdinterop._tree.node import Node
from tdinterop.data._file import File, for_each
from tdinterop.data._index import SHARD_NAME, Commit, Folder, Shard, data_files, has_repeats
from tdinterop.data._mapped import Mapped
from tdinterop.data._shards import blocks
from tdinterop.data._types import (
    Named,
    convert,
    differing,
    naming,
    only,
    unite,
    unite_values,
    without_rows,
)

_MODES = ("create", "append", "overwrite")


def check_mode(mode: str) -> None:
    """Refuse an unknown mode."""
    if mode not in _MODES:
        raise ArgumentError(f"expected one of the modes {list(_MODES)}, got {mode!r}.")


class Committing:
    """One commit. Making this reads the index, and refuses what is bound to fail.

    A writer that `is_alone` commits only its own rows, and no other rank's.
    """

    def __init__(self, folder: Folder, mode: str, *, is_alone: bool) -> None:
        self._folder, self._mode = folder, mode
        self._writer = _writer() if is_alone else None
        self.may_have_happened = False
        self.old = folder.latest()
        self._check_old(is_newer=False)
        if self.old is None and mode != "overwrite":
            self._check_no_other_data()

    def commit(self, shards: list[Shard]) -> Commit:
        """Publish the next version, and give the one that has the shards."""
        if has_repeats(shards):
            raise ArgumentError("expected each shard once, got one twice.")
        folder, names = self._folder, {shard.path for shard in shards}
        if self._mode == "append" and self.old is not None:
            self._check_new(names)
            if not any(shard.rows for shard in shards):
                folder.remove(shards)
                return self.old
        if not shards:
            raise BatchError("expected at least one batch, got none.")
        for attempt in itertools.count():
            old = self.old
            kept = old if self._mode == "append" else None
            every = [*(kept.shards if kept else ()), *shards]
            schema = _schema(folder, kept, shards)
            commit = Commit(1 if old is None else old.number + 1, every, schema, self._writer)
            self.may_have_happened = True
            if folder.publish(commit):
                break
            time.sleep(random.Random().random() * min(0.01 * 2 ** min(attempt, 9), 1))
            self.old = folder.latest()
            # A request that was sent again finds its own first try.
            if self.old is not None and names <= {shard.path for shard in self.old.shards}:
                commit = self.old
                break
            self.may_have_happened = False
            self._check_old(is_newer=True)
            self._check_new(names)
        if old is not None:
            self._tidy(old, commit)
        return commit

    def _check_new(self, names: set[str]) -> None:
        if self.old is not None and not names.isdisjoint(shard.path for shard in self.old.shards):
            raise ArgumentError(f"{self._folder.name} has taken in these shards already.")

    def _check_no_other_data(self) -> None:
        """Files that are data now would be hidden by the folder's first index."""
        folder = self._folder
        paths = [path[len(folder.path) + 1 :] for path in data_files(folder)]
        is_marked = folder.is_marked()  # After the listing: another writer marks, and then writes.
        for path in paths:
            if not (is_marked and SHARD_NAME.fullmatch(path)):
                problem = (
                    f"it has {path} and no index, so a new one would hide those rows. Write to "
                    'another folder, or pass mode="overwrite", which leaves that file alone'
                )
                raise FileExistsError(errno.EEXIST, problem, folder.name)

    def _check_old(self, *, is_newer: bool) -> None:
        if self.old is None or self._mode == "append":
            return
        ranks = 'Ranks share a folder by mode="append", or by write_shards() and one commit'
        job, _, rank = (self._writer or "").partition("/")
        other_job, _, other_rank = str(self.old.writer).partition("/")
        if self._mode == "create":
            problem = 'there is a data set already. Pass mode="append" or "overwrite"'
            problem += f". {ranks}" if self._writer else ""
        elif is_newer:
            problem = f"another writer has committed meanwhile, whose rows would be lost. {ranks}"
        elif job == other_job and rank != other_rank:
            problem = f"rank {other_rank} of this job wrote the rows that would be lost. {ranks}"
        else:
            return
        raise FileExistsError(errno.EEXIST, problem, self._folder.name)

    def _tidy(self, old: Commit, new: Commit) -> None:
        """The commit stands whatever happens here, and an error would say that it did not."""
        kept = {shard.path for shard in new.shards}
        try:
            self._folder.remove([shard for shard in old.shards if shard.path not in kept])
            self._folder.retire(old.number)
        except Exception as error:
            warn(f"{self._folder.name} is committed, but its old files remain: {error}")


def _writer() -> str | None:
    """A name for this job, on which its ranks agree without waiting, and the rank."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return None
    job = default_store().compare_set("tdinterop/job", "", secrets.token_hex(8))
    return f"{job.decode()}/{dist.get_rank()}"


def _schema(folder: Folder, old: Commit | None, shards: list[Shard]) -> Node:
    """The schema of the old rows and the new. Each value that must be converted is tried."""
    before = [folder.file(shard) for shard in old.shards if shard.rows] if old else []
    new = [folder.file(shard) for shard in shards if shard.rows]
    if not new:
        return without_rows(Mapped.outline(folder.file(shards[0]), None, None).node)
    types: list[tuple[list[File], Node]] = []  # Files, in runs that have the same types.

    def outlines() -> Iterator[Named]:
        if old is not None and before:
            types.append((before, old.schema))
            yield folder.name, old.schema
        nodes = for_each(new, lambda file: Mapped.outline(file, None, None).node)
        for file, node in zip(new, nodes, strict=True):
            yield file.name, node
            if types and types[-1][0] is not before and not differing(node, types[-1][1]):
                types[-1][0].append(file)
            else:
                types.append(([file], without_rows(node)))

    def read(tops: list[str]) -> Iterator[Named]:
        keys = [(top,) for top in tops]
        if old is not None and before:
            # If the new rows fit the old types, one old block speaks for all.
            model, (name, block) = only(old.schema, tops), next(blocks(before, None, keys))
            first = name, convert(block, model, united=True)
            with contextlib.suppress(BatchError):
                seen = unite_values(itertools.chain([first], blocks(new, None, keys)))
                if not differing(seen, model):
                    yield name, seen
                    return
            yield first  # So that the old labels keep their codes.
        yield from blocks([*before, *new], None, keys)

    schema = unite(outlines(), read)
    for files, own in types:
        tops = sorted(differing(own, schema))
        for name, block in blocks(files, None, [(top,) for top in tops]) if tops else ():
            with naming(name):
                convert(block, only(schema, tops), united=True)
    return schema
