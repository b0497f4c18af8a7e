"""The back end that Pandera calls, and the functions around it."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from pandera.api.base.error_handler import ErrorHandler
from pandera.api.base.schema import BaseSchema
from pandera.backends.base import BaseSchemaBackend
from pandera.config import ValidationDepth, get_config_context
from pandera.errors import FailureCaseMetadata, SchemaError, SchemaErrors
from pandera.tensordict import TensorDictModel, TensorDictSchema
from torch.utils.data import get_worker_info

from tdinterop import TensorCollection, collate
from tdinterop.adapters.pandera._models import to_schema
from tdinterop.adapters.pandera._run import Run
from tdinterop.adapters.pandera._target import required

if TYPE_CHECKING:
    from pandera.pandas import DataFrameModel, DataFrameSchema

    Schema = TensorDictSchema | type[TensorDictModel]
    FrameSchema = DataFrameSchema | type[DataFrameModel]
else:  # pandas may be absent, and beartype refuses the repr of Pandera's model classes.
    Schema, FrameSchema = TensorDictSchema | type, BaseSchema | type

C = TypeVar("C", bound=TensorCollection)
Strict = bool | Literal["filter"] | None


def validate(
    td: C,
    schema: Schema | FrameSchema,
    *,
    lazy: bool = False,
    inplace: bool = False,
    strict: Strict = None,
    head: int | None = None,
    tail: int | None = None,
    sample: int | None = None,
    random_state: int | None = None,
) -> C:
    """Check a container against a schema or a model, whose `@check` methods run too.

    Args:
        td: A container of either form.
        schema: A TensorDictSchema or a TensorDictModel class; or pandas' DataFrameSchema or
            DataFrameModel, which checks `to_pandas(td)`.
        lazy: Raise SchemaErrors with every failure, and not SchemaError with the first.
        inplace: Coerce and return `td` itself, and not a clone. A failure changes nothing.
        strict: Refuse keys that the schema lacks, or drop them with "filter". The default is
            the model's `Config.strict`, or the schema's `metadata["strict"]`.
        head: Accepted and unused, as by Pandera's own back end for tensors. Every row is checked.
        tail: Unused too.
        sample: Unused too.
        random_state: Unused too.

    Raises:
        pandera.errors.SchemaError: At the first failure.
        pandera.errors.SchemaErrors: With `lazy`, after all failures.
        pandera.errors.SchemaInitError: If a model uses what containers don't support.
        TypeError: If `td` is no container, or `schema` is no schema or model.

    Examples:
        >>> import pandera.tensordict as pa
        >>> schema = pa.TensorDictSchema({"age": pa.Tensor(torch.float32)}, coerce=True)
        >>> td = TensorDict(age=[20, 60], note=["a", "b"], batch_size=[2])
        >>> validate(td, schema, strict="filter").to_dict()
        {'age': tensor([20., 60.])}
    """
    if _is_for_frames(schema):
        from tdinterop.adapters.pandera._frames import validate_frame

        return validate_frame(required(td), schema, lazy=lazy, inplace=inplace, strict=strict)  # type: ignore[return-value]
    run = _start(td, schema, strict)
    config = get_config_context()
    if not config.validation_enabled:
        return td
    errors = _errors(run, config.validation_depth)
    if lazy:
        _raise_all(run, list(errors))
    elif (first := next(errors, None)) is not None:
        raise first
    return run.apply(td) if inplace else TensorCollection.clone(run.td)  # type: ignore[return-value]


def invalid_rows(td: TensorCollection, schema: Schema | FrameSchema) -> torch.Tensor:
    """A bool tensor of the batch's shape that is true on the rows that fail.

    This is a question about the data, so it is answered even while validation is turned off.

    Args:
        td: A container of either form.
        schema: A schema or a model, as for `validate`.

    Raises:
        pandera.errors.SchemaErrors: If a failure is not of certain rows, as a missing key is not.
        TypeError: If `td` is no container, or `schema` is no schema or model.

    Examples:
        >>> import pandera.tensordict as pa
        >>> from pandera import Check
        >>> schema = pa.TensorDictSchema({"age": pa.Tensor(checks=Check.ge(0))})
        >>> td = TensorDict(age=[20, -1], name=["Ada", "Bo"], batch_size=[2])
        >>> td[invalid_rows(td, schema)]["name"]
        ['Bo']
    """
    if _is_for_frames(schema):
        from tdinterop.adapters.pandera._frames import invalid_frame_rows

        return invalid_frame_rows(required(td), schema)
    run = _start(td, schema, None)
    errors = list(_errors(run, None))
    _raise_all(run, [error for error in errors if error.check_output is None])
    invalid = torch.zeros(td.batch_size, dtype=torch.bool)
    for error in errors:
        invalid |= ~error.check_output
    return invalid.to(td.device or "cpu")


class Validated:
    """A collate function that validates the batches of another.

    It checks the first batch and then one in `every`, counting in each worker apart. Every
    batch is coerced and filtered, so that they all have the same keys and dtypes.

    Args:
        schema: A TensorDictSchema or a TensorDictModel class.
        collate_fn: It makes a container of the samples.
        every: How many batches there are to each check.

    Raises:
        TypeError: If `schema` is anything else, such as a schema for DataFrames.
        ValueError: If `every` is no whole number from 1.
        pandera.errors.SchemaError: In a call, at a batch's first failure. One from a DataLoader's
            worker has only its text.

    Examples:
        >>> import pandera.tensordict as pa
        >>> schema = pa.TensorDictSchema({"age": pa.Tensor(torch.float32)}, coerce=True)
        >>> Validated(schema)([{"age": 20}, {"age": 60}])["age"]
        tensor([20., 60.])
    """

    def __init__(
        self, schema: Schema, collate_fn: Callable[[Any], Any] = collate, every: int = 1
    ) -> None:
        if not isinstance(every, int) or every < 1:
            raise ValueError(f"expected every to be a whole number from 1, got {every!r}.")
        to_schema(schema)
        self.schema, self.collate_fn, self.every = schema, collate_fn, every
        self._calls = 0

    def __call__(self, samples: Any) -> Any:
        """Collate and validate."""
        batch = self.collate_fn(samples)
        run, config = _start(batch, self.schema, None), get_config_context()
        is_due, self._calls = self._calls % self.every == 0, self._calls + 1
        if not config.validation_enabled:
            return batch
        error = next(_errors(run, config.validation_depth) if is_due else run.parse(), None)
        if error is not None:
            raise error if get_worker_info() is None else WorkerSchemaError(str(error))
        return run.td


class WorkerSchemaError(SchemaError):
    """A DataLoader rebuilds a worker's error from its text alone, which SchemaError refuses."""

    def __init__(self, message: str) -> None:
        super().__init__(None, None, message)  # type: ignore[no-untyped-call]


class Backend(BaseSchemaBackend):
    """What `schema.validate(td)` and `Model.validate(td)` reach."""

    def validate(self, check_obj: Any, schema: Any, **options: Any) -> Any:
        """Validate a container of either form."""
        return validate(check_obj, schema, **options)

    def failure_cases_metadata(
        self, schema_name: str, schema_errors: list[SchemaError]
    ) -> FailureCaseMetadata:
        """The report of a SchemaErrors."""
        handler = ErrorHandler()
        handler.collect_errors(schema_errors)
        summary = handler.summarize(schema_name)  # type: ignore[no-untyped-call]
        return FailureCaseMetadata(
            failure_cases=[error.failure_cases for error in schema_errors],
            message={level: dict(reasons) for level, reasons in summary.items()},
            error_counts=dict(collections.Counter(e.reason_code.name for e in schema_errors)),
        )


def _is_for_frames(schema: object) -> bool:
    """Told by name, since the other schemas must work without pandas."""
    bases = (schema if isinstance(schema, type) else type(schema)).__mro__
    modules = ("pandera.api.pandas.container", "pandera.api.pandas.model")
    return any(base.__module__ in modules for base in bases)


def _start(td: Any, schema: Any, strict: Strict) -> Run:
    return Run(required(td), to_schema(schema), strict)


def _errors(run: Run, depth: ValidationDepth | None) -> Iterator[SchemaError]:
    yield from run.parse()
    if depth != ValidationDepth.DATA_ONLY:
        yield from run.structure()
    if depth != ValidationDepth.SCHEMA_ONLY:
        yield from run.values()


def _raise_all(run: Run, errors: list[SchemaError]) -> None:
    if errors:
        # SchemaErrors looks the back end up by the schema's exact class, which may be a subclass.
        type(run.schema).register_backend(TensorCollection, Backend)
        raise SchemaErrors(run.schema, errors, run.source)


TensorDictSchema.register_backend(TensorCollection, Backend)
