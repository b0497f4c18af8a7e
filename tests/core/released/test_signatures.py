"""A program written against release 0.1.0 keeps working: no public signature is narrowed."""

import sys
import types

import pytest
from signatures import list_modules, narrowed, released


def test_no_signature_of_the_core_is_narrowed():
    # None does what the default did, and tells it from a True that was given.
    changed = "tdinterop.nn.TensorDictSequential.__init__: inplace defaults to None, not True"
    assert narrowed(released("core")) == [changed]


def test_the_listing_reaches_functions_methods_and_properties():
    stored = released("core")
    assert stored["tdinterop.TensorCollection.save"] == [
        "method",
        "path",
        "*",
        "allow_pickle=False",
    ]
    assert stored["tdinterop.TensorCollection.batch_size"] == ["attribute", "settable"]
    assert stored["tdinterop.TensorDict"] == ["class", "tdinterop.TensorCollection"]
    assert {"tdinterop.nn.TensorDictModule.__init__", "tdinterop.distributed.send"} <= set(stored)


@pytest.fixture
def compare(monkeypatch):
    """What the checker says when a module's source changes from `old` to `new`."""

    def install(source):
        module = types.ModuleType("sample")
        monkeypatch.setitem(sys.modules, "sample", module)
        exec(source, vars(module))
        vars(module).setdefault("__all__", [name for name in vars(module) if name[0] != "_"])
        return module

    def run(old, new):
        stored = list_modules([install(old)])
        assert narrowed(stored) == []
        install(new)
        return narrowed(stored)

    return run


@pytest.mark.parametrize("form", ["def f({}): ...", "class C:\n def __init__(self, {}): ..."])
@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("a, b=1", "a", "b is gone"),
        ("a, b=1", "a, c=1", "b is gone"),
        ("a, b=1", "a, **b", "b is gone"),
        ("a, *, b=1", "a", "b is gone"),
        ("a, /", "", "a is gone"),
        ("a, b", "b, a", "a is no longer at position 0"),
        ("a, b, /", "b, a, /", "a is no longer at position 0"),
        ("a, b=1", "a, c=0, b=1", "b is no longer at position 1"),
        ("a, b=1", "a, *, b=1", "b is no longer at position 1"),
        ("a", "a, /", "a is no longer a keyword"),
        ("a=1", "a", "a is now required"),
        ("a=1", "a=True", "a defaults to True, not 1"),
        ("a=object()", "a=None", "a defaults to None, not <marker>"),
        ("*, a='x=y'", "*, a='x=z'", "a defaults to 'x=z', not 'x=y'"),
        ("a", "a, b", "b is new and required"),
        ("a", "a, *, b", "b is new and required"),
        ("*rest", "", "*rest is gone"),
        ("**options", "", "**options is gone"),
        ("*rest", "a=1, *rest", "a takes the place of *rest"),
        ("a", "a, b=1, *rest, c=2, **options", None),
        ("a: int", "a: float = 1", None),
        ("a, /", "b", None),
        ("a, *, b=1", "a, b=1", None),
        ("*, a=1, b=2", "*, b=2, a=1", None),
        ("*rest, **options", "*args, **kwargs", None),
        ("a=object()", "a=object()", None),
    ],
)
def test_the_checker_tells_narrower_parameters_from_wider(compare, form, old, new, complaint):
    found = [line.partition(": ")[2] for line in compare(form.format(old), form.format(new))]
    assert complaint in found if complaint else found == []


METHOD = "class A:\n def m(self, a=1): ...\n"
PROPERTY = "class A:\n m = property(len{})"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("def f(): ...", "", ["sample.f: is gone"]),
        ("def f(): ...", "def f(): ...\n__all__ = []", ["sample.f: is no longer in __all__"]),
        (METHOD, "", ["sample.A: is gone"]),
        (METHOD, "def A(): ...", ["sample.A: is no longer a class"]),
        (METHOD, "class A: ...", ["sample.A.m: is gone"]),
        ("class A:\n def __eq__(s, o): ...", "class A: ...", ["sample.A.__eq__: is gone"]),
        (PROPERTY.format(", len"), PROPERTY.format(""), ["sample.A.m: is no longer settable"]),
        (
            PROPERTY.format(""),
            METHOD,
            ["sample.A.m: was of the kind 'attribute', and is of 'method'"],
        ),
        (
            "class A:\n @classmethod\n def m(cls, a=1): ...",
            METHOD,
            ["sample.A.m: was of the kind 'call', and is of 'method'"],
        ),
        (
            METHOD + "class B(A): ...",
            METHOD + "class B(A):\n def m(self): ...",
            ["sample.B.m: a is gone"],
        ),
        (
            METHOD + "class B(A): ...",
            METHOD + "class B: ...",
            ["sample.B: is no longer a sample.A", "sample.B.m: is gone"],
        ),
        (METHOD, METHOD.replace("A", "_Base") + "class A(_Base): ...", []),
        (METHOD + " def _private(self): ...", METHOD + " def more(self): ...", []),
        (PROPERTY.format(""), PROPERTY.format(", len"), []),
    ],
)
def test_the_checker_sees_names_and_members(compare, old, new, expected):
    assert compare(old, new) == expected
