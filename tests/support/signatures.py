"""Lists the public API, and says where today's is narrower than a stored listing.

A listing maps each dotted name to its kind and details: a callable's parameters as they would
be written, or a class's public bases. A class lists only the members that those do not give it.
"""

import importlib
import inspect
import json
import pkgutil
from inspect import Parameter

from release_0_1 import DATA

import tdinterop

# Python and torch call these, and tests of pickles and copies hold what they do.
PLUMBING = {
    *("__new__", "__init_subclass__", "__post_init__", "__torch_function__", "__dir__"),
    *("__getattr__", "__setattr__", "__delattr__", "__deepcopy__", "__copy__"),
    *("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"),
}
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
STARS = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}
MISSING = object()


def listing(part):
    """The listing of the "core" or of the "adapters"."""
    package = tdinterop if part == "core" else tdinterop.adapters
    names = [m.name for m in pkgutil.iter_modules(package.__path__) if m.name[0] != "_"]
    names = [name for name in names if name != "ray"]  # Not in the release, nor in `all`.
    modules = [importlib.import_module(f"{package.__name__}.{name}") for name in names]
    return list_modules([tdinterop, *modules] if part == "core" else modules)


def list_modules(modules):
    exported = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        for name in getattr(module, "__all__", ())
    }
    classes = {value: name for name, value in reversed(exported.items()) if inspect.isclass(value)}
    found = {module.__name__: ["module"] for module in modules}
    for name, value in exported.items():
        if not inspect.isclass(value):
            found[name] = (
                ["exported module"] if inspect.ismodule(value) else ["call", *written(value)]
            )
            continue
        # A second name for a class takes its members from the first, as from a base.
        bases = [base for base in value.__mro__ if classes.get(base, name) != name]
        found[name] = ["class", *(classes[base] for base in bases)]
        for member in own_members(value):
            described = describe_member(value, member)
            if not bases or described != describe_member(bases[0], member):
                found[f"{name}.{member}"] = described
    return dict(sorted(found.items()))


def own_members(cls):
    """Those that the package defines. Another library's members change with its version."""
    package = cls.__module__.partition(".")[0]
    return {
        name
        for base in cls.__mro__
        if base.__module__.partition(".")[0] == package
        for name, value in vars(base).items()
        if name[0] != "_" or (name.endswith("__") and callable(value) and name not in PLUMBING)
    }


def describe_member(cls, name):
    member = next((vars(base)[name] for base in cls.__mro__[:-1] if name in vars(base)), MISSING)
    if member is MISSING or (member is None and name[0] == "_"):
        return None
    if isinstance(member, (classmethod, staticmethod)):
        return ["call", *written(getattr(cls, name))]
    if name[0] == "_" and name not in ("__init__", "__call__"):
        return ["operator"]
    if inspect.isfunction(member):
        return ["method", *written(member.__get__(MISSING))]
    if isinstance(member, property):
        return ["attribute", *["settable"] * bool(member.fset), *["deletable"] * bool(member.fdel)]
    return ["attribute"]


def written(function):
    """The parameters as in a `def`, without annotations."""
    words, before = [], None
    for p in inspect.signature(function).parameters.values():
        if before is Parameter.POSITIONAL_ONLY and p.kind is not before:
            words.append("/")
        if p.kind is Parameter.KEYWORD_ONLY and before in (None, *POSITIONAL):
            words.append("*")
        default = "" if p.default is p.empty else f"={shown(p.default)}"
        words.append(f"{STARS.get(p.kind, '')}{p.name}{default}")
        before = p.kind
    return words + ["/"] * (before is Parameter.POSITIONAL_ONLY)


def shown(default):
    """A private marker for "not given" may change its name and type."""
    if inspect.isfunction(default):
        return f"<{default.__name__}>"
    cls = type(default)
    is_marker = cls is object or cls.__module__.partition(".")[0] in ("tdinterop", "dataclasses")
    return "<marker>" if is_marker else repr(default)


def parameters(words):
    """The reverse of `written`, with each default as its text."""
    found, kind = [], Parameter.POSITIONAL_OR_KEYWORD
    for word in words:
        name, has_default, default = word.lstrip("*").partition("=")
        if word == "/":
            found = [p.replace(kind=Parameter.POSITIONAL_ONLY) for p in found]
        elif word.startswith("**"):
            found.append(Parameter(name, Parameter.VAR_KEYWORD))
        elif word.startswith("*"):
            found += [Parameter(name, Parameter.VAR_POSITIONAL)] if name else []
            kind = Parameter.KEYWORD_ONLY
        else:
            found.append(Parameter(name, kind, default=default if has_default else Parameter.empty))
    return found


def narrowed_parameters(old, new):
    """How a call that the words `old` took can fail, or mean something else, under `new`."""
    old, new = parameters(old), parameters(new)
    places, names = [p for p in new if p.kind in POSITIONAL], {p.name: p for p in new}
    matched = set()
    for place, p in enumerate(old):
        if p.kind in STARS:
            if not any(each.kind is p.kind for each in new):
                yield f"{STARS[p.kind]}{p.name} is gone"
            elif p.kind is Parameter.VAR_POSITIONAL and len(places) > place:
                yield f"{places[place].name} takes the place of *{p.name}"
            continue
        at_place = places[place] if p.kind in POSITIONAL and place < len(places) else None
        now = names.get(p.name) if p.kind in NAMED or p.name in names else at_place
        if now is None or now.kind in STARS:
            yield f"{p.name} is gone"
            continue
        matched.add(now.name)
        if p.kind in POSITIONAL and now is not at_place:
            yield f"{p.name} is no longer at position {place}"
        if p.kind in NAMED and now.kind not in NAMED:
            yield f"{p.name} is no longer a keyword"
        if p.default is not p.empty and now.default is p.empty:
            yield f"{p.name} is now required"
        elif p.default is not p.empty and now.default != p.default:
            yield f"{p.name} defaults to {now.default}, not {p.default}"
    for p in new:
        if p.name not in matched and p.kind not in STARS and p.default is p.empty:
            yield f"{p.name} is new and required"


def narrowed_member(old, new):
    if new is None:
        return ["is gone"]
    if old[0] != new[0] and (old[0], new[0]) != ("method", "call"):
        return [f"was of the kind {old[0]!r}, and is of {new[0]!r}"]
    if old[0] in ("call", "method"):
        return narrowed_parameters(old[1:], new[1:])
    return [f"is no longer {word}" for word in old[1:] if word not in new]


def narrowed(stored):
    """One line for each way in which a program that kept to `stored` could now break."""
    found = []
    for name, (kind, *details) in stored.items():
        parent, _, last = name.rpartition(".")
        if stored.get(parent, ["module"])[0] == "class":
            continue
        try:
            value = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            found.append(f"{name}: is gone")
            continue
        if kind != "module" and last not in pkgutil.resolve_name(parent).__all__:
            found.append(f"{name}: is no longer in __all__")
        if kind == "call":
            found += [f"{name}: {text}" for text in narrowed_parameters(details, written(value))]
        elif kind == "class":
            found += narrowed_class(stored, name, value)
    return found


def narrowed_class(stored, name, cls):
    if not inspect.isclass(cls):
        return [f"{name}: is no longer a class"]
    bases, found, members = stored[name][1:], [], {}
    for owner in [*reversed(bases), name]:
        for key, old in stored.items():
            if key.rpartition(".")[0] == owner:
                members[key.rpartition(".")[2]] = old
    for base in bases:
        if not issubclass(cls, pkgutil.resolve_name(base)):
            found.append(f"{name}: is no longer a {base}")
    for member, old in members.items():
        new = describe_member(cls, member)
        found += [f"{name}.{member}: {text}" for text in narrowed_member(old, new)]
    return found


def to_text(found):
    return "{\n" + ",\n".join(f"{json.dumps(n)}: {json.dumps(v)}" for n, v in found.items()) + "\n}"


def released(part):
    return json.loads((DATA / f"signatures_{part}.json").read_text())
