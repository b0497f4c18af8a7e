"""The schema of a TensorDictModel, with the parts that Pandera's own leaves out."""

from __future__ import annotations

import copy
import functools
import inspect
import re
from typing import Any

from pandera.api.checks import Check
from pandera.api.dataframe.model_components import (
    CHECK_KEY,
    DATAFRAME_CHECK_KEY,
    DATAFRAME_PARSER_KEY,
    PARSER_KEY,
)
from pandera.api.tensordict.model_config import BaseConfig
from pandera.errors import SchemaInitError
from pandera.tensordict import Tensor, TensorDictModel, TensorDictSchema

_UNSUPPORTED = ["add_missing_columns", "on_missing_columns", "drop_invalid_rows", "ordered"]
_UNSUPPORTED += ["unique", "from_format", "to_format"]


def to_schema(schema: Any) -> TensorDictSchema:
    """A schema as it is, or a model's."""
    if isinstance(schema, TensorDictSchema):
        return schema
    if isinstance(schema, type) and issubclass(schema, TensorDictModel):
        return _from_model(schema)
    raise TypeError(
        f"expected a TensorDictSchema or a TensorDictModel class, got {type(schema).__name__}."
    )


@functools.lru_cache(maxsize=128)
def _from_model(model: Any) -> TensorDictSchema:
    schema: TensorDictSchema = model.build_schema_()
    fields, parts = {}, {}
    for key, (_, own) in model.__fields__.items():
        field = _declared(model, own.original_name)
        fields[field.name] = field
        parts[field.name] = Tensor(
            dtype=schema.keys[key].dtype,
            shape=field.shape,
            checks=field.checks,
            nullable=field.nullable,
            coerce=field.coerce,
            name=field.name,
            required=field.required,
        )
    schema.keys = parts
    members, options = {}, {}
    for base in reversed(model.__mro__):
        members.update(vars(base))
        for config in reversed(vars(base).get("Config", object).__mro__):
            if config not in BaseConfig.__mro__:
                options.update({n: v for n, v in vars(config).items() if n[0] != "_"})
    refused = [f"Config.{name}" for name in _UNSUPPORTED if options.get(name)]
    for key, field in fields.items():
        if field.regex or field.default is not None:
            refused.append(f"regex= or default= on {key!r}")
    unique = [key for key, field in fields.items() if field.unique]
    schema.checks = [_registered(n, v) for n, v in options.items() if not hasattr(BaseConfig, n)]
    for name, member in members.items():
        if hasattr(member, PARSER_KEY) or hasattr(member, DATAFRAME_PARSER_KEY):
            refused.append(f"the parser {name}")
        if hasattr(member, DATAFRAME_CHECK_KEY):
            schema.checks.append(_bound(getattr(member, DATAFRAME_CHECK_KEY), model))
        if hasattr(member, CHECK_KEY):
            info = getattr(member, CHECK_KEY)
            for key in _targets(info, list(schema.keys), name):
                schema.keys[key].checks.append(_bound(info, model))
    if refused:
        raise SchemaInitError(
            f"{model.__name__} uses {', '.join(refused)}, which containers don't support. "
            "Change the container before validating it; invalid_rows finds the rows to drop."
        )
    schema.name = schema.name or model.__name__
    schema.batch_size, schema.dtype = options.get("batch_size"), options.get("dtype")
    schema.coerce = options.get("coerce", False)
    schema.metadata = {"strict": options.get("strict", False), "unique": unique}
    return schema


def _declared(model: Any, name: str) -> Any:
    """A field as the user wrote it. Pandera hides each inherited one behind a blank field."""
    for base in model.__mro__:
        if (field := vars(base).get(name)) is None:
            continue
        flags = [field.checks, field.nullable, field.unique, field.coerce, field.regex, field.alias]
        is_set = any(flags) or field.shape is not None or not field.required
        if is_set or name in inspect.get_annotations(base):
            return field
    return inspect.getattr_static(model, name)


def _bound(info: Any, model: Any) -> Any:
    # to_check takes the name out of the options, which subclasses of the model share.
    info = copy.copy(info)
    info.check_kwargs = dict(info.check_kwargs)
    return info.to_check(model)


def _targets(info: Any, keys: list[Any], method: str) -> list[Any]:
    names = [getattr(field, "name", field) for field in info.fields]
    if info.regex:
        return [k for k in keys if isinstance(k, str) and any(re.match(n, k) for n in names)]
    if unknown := [name for name in names if name not in keys]:
        raise SchemaInitError(f"the check {method} is for {unknown}, but the fields are {keys}.")
    return names


def _registered(name: str, value: Any) -> Any:
    make = getattr(Check, name)
    if isinstance(value, dict):
        return make(**value)
    return make(*(value if isinstance(value, tuple) else () if value is ... else (value,)))
