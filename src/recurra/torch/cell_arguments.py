"""Check the arguments of `Recurrent`. Only shapes are looked at, so the verdict can be reused."""

from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from recurra.arguments import Arguments
from recurra.backends import selection
from recurra.errors import DTypeError, ShapeError
from recurra.hosts.torch.library import TorchLibrary
from recurra.nests import Nest
from recurra.network import Setting
from recurra.ragged import Ragged
from recurra.sequences import FIRST_ARRAY, Request, RowPlan
from recurra.sharing import Recent
from recurra.torch.layers import flags_of
from recurra.torch.translation.recorder import Argument
from recurra.torch.translation.recordings import Call

_NO_PARAMS = Nest.of("params", None)
_DENSE = frozenset([Tensor, nn.Parameter])
_ARRAYS = frozenset(["static", "reset_state", "lengths", "mask", "resets"])


class Form(NamedTuple):
    """What follows from the nests, shapes and types of a call."""

    call: Call
    setting: Setting
    library: TorchLibrary
    request: Request
    inputs: int  # How many of the given tensors are these, and how many are static.
    static: int
    state: optree.PyTreeSpec
    ragged: Ragged | None


_forms: Recent[object, Form] = Recent(256)


def read(x: Any, state: Any, options: Any) -> tuple[Form, list[Any]]:
    """The form, and the leaves of the inputs, static values, state and reset state."""
    get = options.get
    nests: Any = (x, get("static"), state, get("reset_state"))
    leaves, tree = optree.tree_flatten(nests)
    if x is None or isinstance(x, PackedSequence) or not _DENSE.issuperset(map(type, leaves)):
        return _checked(x, state, options)
    key: list[Any] = [tree, _order(tree), torch.is_grad_enabled(), selection.chosen.get()]
    key += [(each.shape, each.dtype, each.device, each.layout) for each in leaves]
    key += [(name, type(value)) for name, value in options.items()]
    key += [repr(options[name]) for name in options if name not in _ARRAYS]
    if get("reset_state") is None:
        leaves += [None] * tree.child(2).num_leaves
    if (form := _forms.get(known := tuple(key))) is None:
        form, given = _checked(x, state, options)
        # The leaves can be passed on as they are unless they have been reshaped.
        if list(map(id, given)) == list(map(id, leaves)):
            _forms.keep(known, form._replace(request=Request(*form.request[:FIRST_ARRAY])))
        return form, given
    if options:
        reverse, steps, batch, *_ = form.request
        request = Request(reverse, steps, batch, get("lengths"), None, get("mask"), get("resets"))
        form = form._replace(request=request)
    return form, leaves


def _checked(x: Any, state: Any, options: Any) -> tuple[Form, list[Any]]:
    plan = None
    for name in ("mask", "resets"):
        if isinstance(options.get(name), PackedSequence):
            options = options | {name: flags_of(name, options[name], x)}
    if isinstance(x, PackedSequence):
        x, plan = x.data, RowPlan.of_step_sizes(x.batch_sizes, x.sorted_indices, len(x.data))
    nests = {"input": Nest.of("x", x), "state": Nest.of("state", state)}
    if options.get("static") is not None:
        nests["static"] = Nest.of("static", options["static"])
    described = [
        _describe(group, nest, index)
        for group, nest in nests.items()
        for index in range(len(nest.leaves))
    ]
    arguments = _with_flat_rows(x, state, options, plan)
    host: Any = arguments.setting.host
    tree = optree.treespec_tuple([nest.tree for nest in nests.values()])
    form = Form(
        Call(
            tree,
            _order(tree),
            tuple(described),
            arguments.dtype,
            host.device,
            torch.is_grad_enabled(),
        ),
        arguments.setting,
        host.library(arguments.dtype),
        arguments.plan.request,
        len(arguments.inputs.leaves),
        len(arguments.static.leaves),
        arguments.state.tree,
        arguments.ragged,
    )
    return form, arguments.given


def _order(tree: optree.PyTreeSpec) -> str:
    return repr(tree.unflatten(range(tree.num_leaves)))


def _describe(group: str, nest: Nest, index: int) -> Argument:
    if not isinstance(tensor := nest.rows(index), Tensor):
        kind = type(tensor).__name__
        raise DTypeError(f"{nest.name_of(index)} is of type {kind}, expected a tensor.")
    shape = tensor.shape[1:] if group != "input" and tensor.dim() > 2 else tensor.shape[-1:]
    return Argument(group, tuple(map(int, shape)), tensor.dtype)


def _with_flat_rows(x: Any, state: Any, options: Any, plan: RowPlan | None) -> Arguments:
    """A state may have more axes after the batch, such as one for heads."""

    def flat(nest: Any) -> Any:
        return optree.tree_map(
            lambda each: each.flatten(1) if isinstance(each, Tensor) and each.dim() > 2 else each,
            nest,
        )

    changed = {name: flat(options[name]) for name in ("static", "reset_state") if name in options}
    try:
        return Arguments(x, flat(state), options | changed, _NO_PARAMS, plan=plan)
    except ShapeError:
        pass
    # This names the shapes that were really given.
    return Arguments(x, state, options, _NO_PARAMS, plan=plan)
