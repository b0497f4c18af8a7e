"""One buffer, pickles and files."""

from __future__ import annotations

from typing import Any, Self, SupportsIndex

from tdinterop._files.loading import load_written
from tdinterop._files.saving import FilePath, save_and_open
from tdinterop._files.stores import Options, save_to
from tdinterop._methods.placement import PlacementMethods
from tdinterop._mmap import file_of
from tdinterop._packing.consolidating import buffer_of, consolidate
from tdinterop._packing.tasks import reduce_for_anyone, size_of, token_of
from tdinterop._tree.node import N, Node, find, tensors


class StoringMethods(Node):
    """All of these use the packed form."""

    __slots__ = ()

    def consolidate(self) -> Self:
        """A locked copy whose tensors are views of one buffer, so it is sent or moved at once.

        Raises:
            RuntimeError: If a tensor is not dense, or the tensors are on several devices.

        Examples:
            >>> td = TensorDict(x=torch.ones(2, 3), ids=[[1, 2], [3]], batch_size=[2])
            >>> td.is_consolidated(), td.consolidate().is_consolidated()
            (False, True)
        """
        out = consolidate(self)
        out._locked = True
        return out

    def is_consolidated(self) -> bool:
        """Whether the tensors are, right now, exactly the views of one buffer.

        See `consolidate` for an example.
        """
        return buffer_of(self) is not None

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return reduce_for_anyone(self, int(protocol))

    # Dask asks `sys.getsizeof`, to decide where a task runs and what goes to disk.
    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + size_of(self)

    # Dask would hash the hidden dataclass field, which has no keys, specs or objects.
    def __dask_tokenize__(self) -> str:
        devices = [str(tensor.device) for tensor in tensors(self)]
        if set(devices) <= {"cpu", "meta"}:
            return token_of(self)
        # The pickle of a device's buffer differs each time.
        return token_of(PlacementMethods.cpu(self)) + ",".join(devices)  # type: ignore[type-var]

    def save(
        self, path: FilePath, *, allow_pickle: bool = False, storage_options: Options = None
    ) -> None:
        """Write one safetensors file. `path` holds the old file or the new one at every moment.

        Args:
            path: A path, or an fsspec URL such as "s3://bucket/file.safetensors".
            allow_pickle: Whether objects that need pickle may be stored.
            storage_options: For fsspec's file system, such as credentials.

        Raises:
            TypeError: If an entry cannot be stored, or only by pickle.
            OSError: If the file cannot be written.

        Examples:
            >>> td = TensorDict(ids=[[1, 2], [3]], text=["a b", "c"], batch_size=[2])
            >>> td.save("rows.safetensors")
            >>> load("rows.safetensors")[1].decode()
            {'ids': [3], 'text': 'c'}
        """
        save_to(self, path, storage_options, allow_pickle)

    def memmap(self, path: FilePath, *, allow_pickle: bool = False) -> Self:
        """Save, and return a locked container whose writes in place go to the file.

        Args:
            path: A local path. A file that is there is replaced.
            allow_pickle: Whether objects that need pickle may be stored.

        Raises:
            TypeError: If an entry cannot be stored, or only by pickle.
            ValueError: If `path` is a URL.
            OSError: If the file cannot be written.

        Examples:
            >>> mapped = TensorDict(x=[1, 2], batch_size=[2]).memmap("rows.safetensors")
            >>> mapped[0] = {"x": 9}
            >>> mapped.is_memmap(), load("rows.safetensors")["x"]
            (True, tensor([9, 2]))
        """
        return _mapped(self, path, allow_pickle, blank=False)

    def memmap_(self, path: FilePath, *, allow_pickle: bool = False) -> Self:
        """Like `memmap`, but this container's own entries are replaced.

        See `memmap` for an example.

        Args:
            path: A local path. A file that is there is replaced.
            allow_pickle: Whether objects that need pickle may be stored.

        Raises:
            TypeError: If an entry cannot be stored, or only by pickle.
            ValueError: If `path` is a URL.
            OSError: If the file cannot be written.
        """
        mapped = StoringMethods.memmap(self, path, allow_pickle=allow_pickle)
        _take_over(self, mapped)
        self._locked = True
        return self

    def memmap_like(self, path: FilePath, *, allow_pickle: bool = False) -> Self:
        """Like `memmap`, but the rows' numbers are zeros, for any process to fill.

        Python objects, unbatched tensors and the shapes of ragged rows are saved as they are.

        Args:
            path: A local path. A file that is there is replaced.
            allow_pickle: Whether objects that need pickle may be stored.

        Raises:
            TypeError: If an entry cannot be stored, or only by pickle.
            ValueError: If `path` is a URL.
            OSError: If the file cannot be written.

        Examples:
            >>> row = TensorDict(x=[1, 2])
            >>> room = row.expand(1000).memmap_like("room.safetensors")
            >>> room[1] = row
            >>> load("room.safetensors")[:3]["x"].tolist()
            [[0, 0], [1, 2], [0, 0]]
        """
        return _mapped(self, path, allow_pickle, blank=True)

    def is_memmap(self) -> bool:
        """Whether there are tensors, and all lie in mapped files. See `memmap` for an example."""
        filled = [tensor for tensor in tensors(self) if tensor.numel()]
        return bool(filled) and all(file_of(tensor) is not None for tensor in filled)


def _mapped(like: N, path: FilePath, allow_pickle: bool, *, blank: bool) -> N:
    with save_and_open(like, path, allow_pickle=allow_pickle, blank=blank) as file:
        out = load_written(file, path, "r+", like, allow_pickle=allow_pickle)
    out._locked = True
    return out


def _take_over(node: Node, source: Node) -> None:
    node._device, node._base = source._device, source._base
    node._spec, node._valid = source._spec, source._valid
    for key, entry in source._entries.items():
        if isinstance(entry, Node):
            _take_over(find(node, (key,)), entry)
        else:
            node._entries[key] = entry
