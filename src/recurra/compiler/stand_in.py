"""How a value with no numbers answers Python and NumPy: with a translation, or a clear refusal."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from recurra.errors import DTypeError, TraceError, blame

# What NumPy's functions and methods do with a traced value. numpy_functions.py fills these in.
NUMPY_FUNCTIONS: dict[object, Callable[..., Any]] = {}
NUMPY_METHODS: dict[str, Callable[..., Any]] = {}


class TraceAttributeError(TraceError, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""


class StandIn:
    __slots__ = ()

    def __bool__(self) -> NoReturn:
        raise TraceError(blame("branches on a traced value. Use recurra.where(condition, a, b)."))

    def _refuse_number(self, *_: object) -> NoReturn:
        raise TraceError(
            blame(
                "needs the number in a traced value, which has none yet. Use recurra's functions, "
                "not math's; do look-ups and sampling in a Python loop around step."
            )
        )

    __float__ = __int__ = __index__ = __round__ = _refuse_number

    def _refuse_rounding(self, _: object) -> NoReturn:
        raise TraceError(blame("uses // or %, which cells lack. Compute it outside, as an input."))

    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _refuse_rounding

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TraceError(
            blame(
                "turns a traced value into a NumPy array, or indexes with one. Join values with "
                "recurra.concatenate; do look-ups in a Python loop around step."
            )
        )

    def __setitem__(self, *_: object) -> NoReturn:
        raise TraceError(
            blame("assigns into a traced value. Build a new one with recurra.concatenate or where.")
        )

    def __getattr__(self, name: str) -> Any:
        if name in NUMPY_METHODS:
            return partial(_with_numpy_arguments, name, NUMPY_METHODS[name], self)
        raise TraceAttributeError(
            blame(
                f"uses .{name}, which a traced {type(self).__name__.lower()} lacks. "
                "Use the functions of the cell language, such as recurra.tanh(x)."
            )
        )

    @classmethod
    def __torch_function__(cls, function: Any, *_: object, **__: object) -> NoReturn:
        # A tensor's operators take this for NotImplemented, and so defer to ours.
        raise TraceError(
            blame(
                f"calls PyTorch's {function.__name__} on a traced value. Use the functions of the "
                "cell language, such as recurra.tanh, or give a module to recurra.torch.Recurrent."
            )
        )

    def __array_ufunc__(self, function: Any, method: str, *values: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            raise TraceError(
                blame(
                    f"calls numpy.{function.__name__} in place or with options. "
                    "Write a new value instead, as in y = y + x."
                )
            )
        return self.__array_function__(function, (), values, {})

    def __array_function__(
        self, function: Any, _: object, values: Sequence[Any], options: dict[str, Any]
    ) -> Any:
        if function not in NUMPY_FUNCTIONS:
            raise TraceError(
                blame(
                    f"calls {function.__name__}, which cells lack. Use the functions of the cell "
                    "language, or compute it outside the cell and pass it as an input."
                )
            )
        return _with_numpy_arguments(
            function.__name__, NUMPY_FUNCTIONS[function], *values, **options
        )


def _with_numpy_arguments(
    name: str, function: Callable[..., Any], /, *values: Any, **options: Any
) -> Any:
    try:
        return function(*values, **options)
    except TypeError as error:
        if isinstance(error, TraceError | DTypeError):
            raise
        given = ", ".join(f"{key}=" for key in options) or "these arguments"
        raise TraceError(blame(f"calls {name} with {given}, which a cell cannot take.")) from error
