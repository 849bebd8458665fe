"""A job as a differentiable function. First derivatives are kernels, and all others interpreted."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from recurra.backends import selection
from recurra.errors import ArgumentError
from recurra.hosting import uncompiled
from recurra.hosts.torch import batching, devices, modes, operators
from recurra.hosts.torch.jobs import Flags, GpuJob, Job
from recurra.hosts.torch.tensors import Tensors
from recurra.sequences import FIRST_ARRAY, REQUEST_SIZE, Request, split_request


def run(job: Job, request: Request, tensors: Tensors, device: torch.device) -> Sequence[Tensor]:
    """The job's results. The request's arrays must be tensors."""
    chosen = devices.job_on(device, job)
    if job.checkpoint and (device.type != "cpu" or isinstance(chosen, GpuJob)):
        raise ArgumentError("checkpoint is True, which only the CPU's kernels can take.")
    return job.interpret(request, tensors) if chosen is None else _run(chosen, request, tensors)


def _run(job: Job, request: Request, tensors: Tensors) -> Sequence[Tensor]:
    if modes.is_forward_mode():
        return job.interpret(request, tensors)
    wanted: Flags = ()
    if torch.is_grad_enabled() and not modes.is_recorded():
        wanted = tuple([each is not None and each.requires_grad for each in tensors])
        wanted = wanted if True in wanted else ()
    if modes.transforms():
        return _apply_scan(job, wanted, *request, *tensors)[:-1]  # type: ignore[no-any-return]
    if wanted:
        if not (request.lengths is request.mask is request.resets is None):
            request = request.copy()  # These are often buffers, refilled before the backward pass.
        return _apply_untransformed(job, wanted, *request, *tensors)[:-1]  # type: ignore[no-any-return]
    return _forward(job, (), request, tensors)


def _needs_interpreter() -> bool:
    return modes.is_forward_mode() or selection.chosen.get() == "interpreter"


def _forward(job: Job, wanted: Flags, request: Request, tensors: Tensors) -> list[Tensor]:
    if modes.is_unobserved((*request, *tensors)):
        return job.forward(wanted, request, tensors)
    return operators.forward(job, wanted, request, tensors)


def _backward(
    job: Job,
    wanted: Flags,
    request: Request,
    tensors: Tensors,
    saved: Tensor | None,
    seeds: Tensors,
) -> list[Tensor | None]:
    if saved is None:
        saved = _forward(job, wanted, request, tensors)[-1]
    if modes.is_unobserved((*request, *tensors, *seeds)):
        return job.backward(wanted, request, tensors, saved, seeds)
    return operators.backward(job, wanted, request, tensors, saved, seeds)


def pull_through(
    function: Callable[[list[Any]], Sequence[Any]],
    values: Sequence[Any],
    wanted: Sequence[bool],
    seeds: Tensors,
) -> list[Tensor | None]:
    """The gradients of the wanted values, from the cotangents of some of a function's results."""
    used = [seed is not None for seed in seeds]
    if not any(used) or not any(wanted):
        return [None] * len(values)

    def chosen_results(*chosen: Tensor) -> list[Tensor]:
        pairs = zip(values, operators.spread(wanted, chosen), strict=True)
        return list(compress(function([old if new is None else new for old, new in pairs]), used))

    chosen, cotangents = list(compress(values, wanted)), list(compress(seeds, used))
    found: Sequence[Any]
    if modes.is_recorded():
        # An exporter can follow autograd into our operators, but not torch.func.
        with torch.enable_grad():
            leaves = [each.detach().requires_grad_() for each in chosen]
            results = chosen_results(*leaves)
            found = torch.autograd.grad(results, leaves, cotangents, allow_unused=True)
    else:
        with modes.without_autocast():
            found = torch.func.vjp(chosen_results, *chosen)[1](cotangents)
    return operators.spread(wanted, found)


def _interpreted_backward(
    job: Job, wanted: Flags, request: Request, tensors: Tensors, seeds: Tensors
) -> list[Tensor | None]:
    return pull_through(lambda tensors: job.interpret(request, tensors), tensors, wanted, seeds)


def _remember(context: Any, job: Job, wanted: Flags, flat: Sequence[Any]) -> None:
    """`flat` is a request and then tensors. Autograd notices if any is changed in place."""
    context.call = (job, wanted, flat[:FIRST_ARRAY])
    context.save_for_backward(*flat[FIRST_ARRAY:])
    context.set_materialize_grads(False)


def _recall(context: Any) -> tuple[Job, Flags, Request, Sequence[Any]]:
    (job, wanted, sizes), kept = context.call, context.saved_tensors
    arrays = REQUEST_SIZE - FIRST_ARRAY
    return job, wanted, Request(*sizes, *kept[:arrays]), kept[arrays:]


@uncompiled
def _gradients(context: Any, needed: Flags, seeds: Tensors) -> Sequence[Tensor | None]:
    job, wanted, request, (*tensors, saved) = _recall(context)
    present = [seed for seed in seeds if seed is not None]
    if not present:
        return [None] * len(tensors)
    if _needs_interpreter() or any(map(modes.is_batched_by_autograd, present)):
        return _interpreted_backward(job, needed, request, tensors, seeds)
    # Under nested transforms, an outer one may need other gradients than were foreseen.
    saved = saved if needed == wanted else None
    if torch.is_grad_enabled() or modes.transforms():
        return _apply_pull(job, needed, *request, *tensors, saved, *seeds)  # type: ignore[no-any-return]
    return _backward(job, needed, request, tensors, saved, seeds)


class RecurraScan(torch.autograd.Function):
    """(job, wanted, *request, *tensors) gives the results, then the saved values or None."""

    @staticmethod
    def forward(job: Job, wanted: Flags, *flat: Any) -> tuple[Any, ...]:
        made = _forward(job, wanted, *split_request(flat))
        return tuple(made) if wanted else (*made, None)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        _remember(context, inputs[0], inputs[1], (*inputs[2:], output[-1]))

    @staticmethod
    def backward(context: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        found = _gradients(context, context.needs_input_grad[2 + REQUEST_SIZE :], seeds[:-1])
        return (*[None] * (2 + REQUEST_SIZE), *found)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], job: Job, _: Flags, *flat: Any) -> Any:
        def plain(*flat: Any) -> Sequence[Tensor]:
            return _run(job, *split_request(flat))

        if batching.can_fold(job, flat, axes[2:]):
            results, result_axes = batching.folded(plain, job, info.batch_size, flat, axes[2:])
        else:
            results, result_axes = batching.looped(plain, info.batch_size, flat, axes[2:])
        return (*results, None), (*result_axes, None)


# `apply` spends 25 microseconds on arguments that only transforms need prepared.
_apply_untransformed: Any = super(torch.autograd.Function, RecurraScan).apply


class RecurraPull(torch.autograd.Function):
    """(job, wanted, *request, *tensors, saved, *seeds) gives each tensor's gradient, or None."""

    @staticmethod
    def forward(job: Job, wanted: Flags, *flat: Any) -> tuple[Tensor | None, ...]:
        request, rest = split_request(flat)
        saved, *seeds = rest[len(wanted) :]
        return tuple(_backward(job, wanted, request, rest[: len(wanted)], saved, seeds))

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], _: object) -> None:
        _remember(context, inputs[0], inputs[1], inputs[2:])

    @staticmethod
    def backward(context: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        job, wanted, request, rest = _recall(context)

        def first(rest: Sequence[Any]) -> Sequence[Tensor | None]:
            count = len(wanted)
            return _interpreted_backward(job, wanted, request, rest[:count], rest[count + 1 :])

        found = pull_through(first, rest, context.needs_input_grad[2 + REQUEST_SIZE :], seeds)
        return (*[None] * (2 + REQUEST_SIZE), *found)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], job: Job, wanted: Flags, *flat: Any) -> Any:
        def plain(*flat: Any) -> Any:
            return _apply_pull(job, wanted, *flat)

        return batching.looped(plain, info.batch_size, flat, axes[2:])


_apply_scan: Any = RecurraScan.apply
_apply_pull: Any = RecurraPull.apply


def _remember_operator(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    """An exported program saves nothing, so its backward first runs forward again."""
    job, _, request, tensors = operators.read(inputs)
    ctx.present = [each is not None for each in tensors]
    _remember(ctx, job, (), (*request, *tensors, None))


def _operator_gradients(context: Any, seeds: Tensors) -> tuple[Any, ...]:
    needed = tuple(map(bool, operators.spread(context.present, context.needs_input_grad[-1])))
    found = _gradients(context, needed, seeds[: len(context.call[0].results)])
    return (*[None] * (len(context.needs_input_grad) - 1), list(compress(found, context.present)))


torch.library.register_autograd(
    "recurra::scan", _operator_gradients, setup_context=_remember_operator, lib=operators.LIBRARY
)
