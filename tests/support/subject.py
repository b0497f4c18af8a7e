"""What a row of the table in `methods` works on: one method, one kind, one form, one device."""

import dataclasses

import torch
from rows import Metres, check, ids_of, make

from tdinterop import is_tensor_collection

CPU = torch.device("cpu")
UNEVEN = ids_of(2, 3)
OBJECTS = ("column", "whole")


@dataclasses.dataclass
class Subject:
    name: str
    kind: str
    form: str
    device: torch.device = CPU  # Where the container's tensors are.
    operands: torch.device = CPU  # Where indices, masks and written rows are.

    def reference(self, ids=UNEVEN):
        return make(ids, [self.kind], self.form, with_ids=False)

    def make(self, ids=UNEVEN):
        return self.place(self.reference(ids))

    def operand(self, ids=UNEVEN):
        return self.place(self.reference(ids), self.operands)

    def place(self, td, device=None):
        """A TensorDict gets the device as its own. A TensorClass only has its tensors there."""
        device = device or self.device
        if device == CPU:
            return td
        return td.to(device) if self.form == "dict" else td.empty().update(td.to(device))

    def call(self, td, *args, **options):
        """Call the method on a container, or on the CPU tensor that says what to expect."""
        args = self._moved(args) if is_tensor_collection(td) else args
        return getattr(td, self.name)(*args, **options)

    def _moved(self, value):
        if isinstance(value, tuple):
            return tuple(map(self._moved, value))
        return value.to(self.operands) if type(value) is torch.Tensor else value

    def numbers(self, td, device=None):
        """The entry's tensors, read through the public API. They must be on the device."""
        if self.kind in OBJECTS:
            return []
        if self.kind == "ragged":
            found = list(td.flatten()["ragged"].unbind())
        else:
            found = [td["nested", "x"] if self.kind == "nested" else td[self.kind]]
        assert {t.device for t in found} <= {device or self.device}
        return found

    def check(self, td, ids=UNEVEN, form=None):
        if self.device != CPU:
            self.numbers(td)
            td = td.cpu()
        check(td, ids, [self.kind], form or self.form)

    def check_values(self, td, fn):
        """Assert that `td` is `make()` with `fn` applied to its numbers, and no more."""
        source = self.reference()
        assert type(td) is type(source)
        assert (td.batch_size, list(td.keys(True))) == (source.batch_size, list(source.keys(True)))
        assert type(td.get(self.kind)) is type(source.get(self.kind))
        for actual, before in zip(self.numbers(td), self.numbers(source, CPU), strict=True):
            plain = actual.as_subclass(torch.Tensor).cpu()
            torch.testing.assert_close(plain, fn(before.as_subclass(torch.Tensor)))
        if self.kind == "subclass":
            assert (type(td["subclass"]), td["subclass"].origin) == (Metres, "sea level")
        if self.kind in OBJECTS:
            self.check(td)
        if self.kind == "nested":
            assert td["nested", "tag"] == source["nested", "tag"]
