"""Checks what `help()` says of the public API, and runs its examples.

A call without an example of its own points to its family's: "See `abs` for an example."
"""

import contextlib
import doctest
import inspect
import re

import torch
from signatures import own_members

import tdinterop

POINTER = re.compile(r"See\s+`(\w+)`\s+for\s+an\s+example")


def public(*modules):
    """(dotted name, value, its module, its class or None) of each public name, once."""
    found, seen = [], set()
    for module in modules:
        for name in module.__all__:
            value = getattr(module, name)
            if not callable(value) or id(value) in seen:
                continue
            seen.add(id(value))
            found.append((f"{module.__name__}.{name}", value, module, None))
            for member in sorted(own_members(value)) if inspect.isclass(value) else ():
                own = inspect.getattr_static(value, member)
                own = getattr(own, "__func__", own)
                is_call = inspect.isfunction(own) or isinstance(own, property)
                if is_call and member[0] != "_" and id(own) not in seen:
                    seen.add(id(own))
                    found.append((f"{module.__name__}.{name}.{member}", own, module, value))
    return found


def text_of(value):
    """Its own words. What it would inherit from another library does not count."""
    return inspect.cleandoc(value.__doc__ or "")


def parameters_of(value):
    if isinstance(value, property):
        return []
    if inspect.isclass(value):
        if value is tdinterop.TensorClass or "__init__" not in own_members(value):
            return []  # The arguments of a TensorClass are its subclass's fields.
        value = value.__init__
    return [name for name in inspect.signature(value).parameters if name not in ("self", "cls")]


def described(text):
    """The names under "Args:"."""
    section = re.search(r"^Args:\n((?: .*\n?)+)", text, re.MULTILINE)
    return re.findall(r"^    \**(\w+):", section[1], re.MULTILINE) if section else []


def faults(value, module, owner):
    """What a docstring lacks."""
    text = text_of(value)
    if not text:
        return ["has no docstring"]
    wanted, given = parameters_of(value), described(text)
    found = [f"does not describe {name}" for name in wanted if name not in given]
    found += [f"describes {name}, which it does not take" for name in given if name not in wanted]
    if isinstance(value, property) or ">>>" in text:
        return found
    if not (pointer := POINTER.search(text)):
        return [*found, "has no example"]
    family = getattr(owner, pointer[1], None) or getattr(module, pointer[1], None)
    if ">>>" not in text_of(family):
        found.append(f"points to {pointer[1]}, which has no example")
    return found


def run_examples(name, value, module, folder):
    """The report of the examples that fail. They see torch, and the public names."""
    scope = {"__name__": "example", "torch": torch, "tdinterop": tdinterop}
    scope |= {n: getattr(home, n) for home in (tdinterop, module) for n in home.__all__}
    test = doctest.DocTestParser().get_doctest(text_of(value), scope, name, None, None)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    runner = doctest.DocTestRunner(verbose=False, optionflags=flags)
    report = []
    with contextlib.chdir(folder), torch.random.fork_rng([]):
        torch.manual_seed(0)
        runner.run(test, out=report.append)
    return "".join(report)
