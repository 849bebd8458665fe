"""JAX as a host of `scan` and the operators."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from recurra.arrays import FLOAT32, Array, DType
from recurra.errors import DTypeError
from recurra.hosting import is_jax, is_tracer
from recurra.hosts.jax import calls, releases
from recurra.hosts.jax.jobs import Arrays
from recurra.hosts.jax.library import HALVES, JaxLibrary
from recurra.network import Network, Setting
from recurra.sequences import Extent, Request

_COUNTS_AS: dict[Any, DType] = dict.fromkeys(HALVES, FLOAT32) | {
    np.dtype(code): np.dtype(code) for code in "?fd" + np.typecodes["AllInteger"]
}


@dataclass(frozen=True)
class JaxHost:
    """It has no device, since JAX decides that when it lowers a call."""

    def __str__(self) -> str:
        return "a JAX array"

    def dtype(self, array: Any, name: Callable[[], str]) -> DType:
        if (found := _COUNTS_AS.get(array.dtype)) is None:
            raise DTypeError(
                f"{name()} has dtype {array.dtype}, expected floats of 16, 32 or 64 bits, "
                "integers of 8 or more, or booleans."
            )
        return found

    def traits(self, arrays: Iterable[Any]) -> Hashable | None:
        found: list[Any] = []
        for each in arrays:
            if each is None:
                found.append(None)
            elif type(each) is np.ndarray or (is_jax(each) and not is_tracer(each)):
                found.append((type(each), each.shape, each.dtype))
            else:
                return None
        return tuple(found)

    def is_transposed(self, array: Any) -> bool:
        return False

    def numbers(self, array: Any) -> list[Any] | None:
        return None if is_tracer(array) else array.tolist()

    def to_numpy(self, array: Any) -> Array:
        return np.asarray(array, FLOAT32 if array.dtype in HALVES else None)

    def cast(self, array: Any, type_name: str) -> Any:
        return array.astype(jax.dtypes.canonicalize_dtype(type_name))

    def spell_cast(self, type_name: str) -> str:
        return f".astype(jax.numpy.{type_name})"

    def trainable(self, array: Array, type_name: str) -> Any:
        with jax.ensure_compile_time_eval():  # The caller keeps it beyond any trace.
            return jnp.asarray(array, type_name)

    def concatenate(self, arrays: list[Any]) -> Any:
        return jnp.concatenate(arrays)

    def where(self, test: Any, number: float, array: Any) -> Any:
        return jnp.where(jnp.broadcast_to(test, array.shape), number, array)

    def ascontiguousarray(self, array: Any) -> Any:
        return array

    def library(self, dtype: DType) -> JaxLibrary:
        return JaxLibrary(dtype)

    def routine(self, network: Network, setting: Setting) -> Callable[..., tuple[Any, ...]]:
        return calls.routine(network, setting)

    def pull(
        self,
        function: Callable[[list[Any]], Sequence[Any]],
        values: Sequence[Any],
        wanted: Sequence[bool],
        seeds: Sequence[Any],
    ) -> list[Any]:
        used = [seed is not None for seed in seeds]
        chosen = [x if is_wanted else None for x, is_wanted in zip(values, wanted, strict=True)]

        def used_results(chosen: list[Any]) -> list[Any]:
            pairs = zip(values, chosen, strict=True)
            return [*compress(function([old if new is None else new for old, new in pairs]), used)]

        results, pullback = jax.vjp(used_results, chosen)
        pairs = zip(compress(seeds, used), results, strict=True)
        # One row may stand for the cotangent of every sequence's state.
        return list(pullback([jnp.broadcast_to(seed, x.shape) for seed, x in pairs])[0])

    def foresee(self, setting: Setting, request: Request, given: Arrays) -> tuple[str, Extent]:
        """For `explain`: how JAX runs a call, and the extent that its kernels are chosen for."""
        rows = calls.checked(setting, request, given)[0]
        if calls.target_of(setting) is None or not releases.is_known():
            return "JAX: the interpreter under lax.scan\n", rows.extent
        return "JAX: on the CPU, the kernels below; elsewhere, lax.scan\n", rows.extent


_HOST = JaxHost()


def host_of(array: Any) -> JaxHost:
    return _HOST
