"""A pullback for a host's arrays, which that host's own differentiation serves."""

from collections.abc import Sequence
from typing import Any

from recurra.arrays import copy_of
from recurra.hosting import is_tracer
from recurra.pullback import Derivative, Gradients, Pullback
from recurra.ragged import Ragged
from recurra.sequences import Request


class HostedPullback(Pullback):
    """It runs forward again, so that the host may also differentiate the gradients."""

    def __init__(
        self, derivative: Derivative, request: Request, given: Sequence[Any], ragged: Ragged | None
    ) -> None:
        self._derivative, self._request, self._ragged = derivative, request, ragged
        self._values = [copy_of(each) for each in (*given, *derivative.model.operands)]
        if is_tracer(request.offsets):
            self._total = given[0].shape[0]

    def attempt(self, seeds: list[Any]) -> None:
        """No kernel would check the cotangents."""

    def of_checked(self, seeds: list[Any]) -> Gradients:
        """As `of_leaves`, for cotangents that are known to fit. It reads no offsets."""
        return self._run(seeds)

    def _run(self, seeds: list[Any]) -> Gradients:
        derivative, host = self._derivative, self._derivative.setting.host
        assert host is not None
        model, setting = derivative.model, derivative.setting
        library, count = host.library(setting.dtype), len(self._values) - len(model.operands)

        def results(values: list[Any]) -> Any:
            weights = model._replace(operands=values[count:]).weights(setting.dtype, host)
            routine = model.network.routine(setting, None)
            return routine(None, None, *self._request, *values[:count], *weights)

        values: list[Any] = [
            each if each is None else library.convert(each) for each in self._values
        ]
        wanted = [index in derivative.made for index in range(count)]
        wanted += [index in derivative.operands for index in range(len(model.operands))]
        for index in derivative.made:
            if values[index] is None:
                values[index] = library.full(self._shape_of(index), 0)
        seeds = [each if each is None else library.convert(each) for each in seeds]
        found = host.pull(results, values, wanted, seeds)
        for index, is_wanted in enumerate(wanted):
            if is_wanted and found[index] is None:
                found[index] = library.full(values[index].shape, 0)
        if self._ragged is not None:
            for index in range(len(model.network.signature.inputs.widths)):
                found[index] = self._ragged.with_values(found[index]) if wanted[index] else None

        def of_operand(position: int, transposed: bool) -> Any:
            return found[count + position].T if transposed else found[count + position]

        params = [each and of_operand(*each) for each in derivative.params]
        gradients: Any = derivative.tree.unflatten(
            [*params, *map(found.__getitem__, derivative.order)]
        )
        return gradients  # type: ignore[no-any-return]

    def _shape_of(self, index: int) -> tuple[Any, ...]:
        """That of a state that was left out."""
        model, setting = self._derivative.model, self._derivative.setting
        shape = model.network.formals(setting)[index].shape
        return tuple([self._request.batch if size == "batch" else size for size in shape])
