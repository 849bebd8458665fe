"""Emit a step's kernel: one function for each phase, which calls one for each stage.

All take (context, first, count, parity): `count` rows of the chunk from `first` on, and which of
the two state blocks is current.
"""

import math
from contextlib import nullcontext
from functools import reduce

from recurra.backends.cpu import direct, gradients
from recurra.backends.cpu.blocks import Block, Site, Stores
from recurra.backends.cpu.blueprint import Blueprint
from recurra.backends.cpu.ir import WORD, Integer, Module, Variable
from recurra.backends.cpu.mathematics import LOWERINGS
from recurra.backends.cpu.records import Context
from recurra.backends.cpu.sweep import emit_products
from recurra.backends.cpu.vectors import Mask, Vector
from recurra.compiler.stages import Phase, Place

PHASES = tuple(phase.name.lower() for phase in Phase)

# Each reduction's neutral element, and how it combines two vectors.
_REDUCTIONS = {"sum": (0.0, LOWERINGS["add"]), "max": (-math.inf, LOWERINGS["maximum"])}


def emit_kernel(module: Module, blueprint: Blueprint) -> None:
    stages, idle = blueprint.schedule.stages, blueprint.schedule.only_for_state
    for number, stage in enumerate(stages):
        with module.function(f"stage{number}", 4) as code:
            site = Site(code, blueprint, stage)
            if not stage.sums:
                _elementwise(site, stage.stores)
            elif stage in blueprint.panels:
                emit_products(site, blueprint.panels[stage])
            else:
                _unpacked_sum(site)
    for phase, name in zip(Phase, PHASES, strict=True):
        with module.function(name, 4) as code:
            context = Context(code.arguments[0])
            for number, stage in enumerate(stages):
                if stage.phase is phase:
                    with code.when(context.drops_state == 0) if stage in idle else nullcontext():
                        code.call(f"stage{number}", *code.arguments)
                        context.wait_for_team()
            for left, right, view in blueprint.schedule.outers if phase is Phase.AFTER else ():
                gradients.add_outer(code, blueprint, left, right, view, count=code.arguments[2])
                context.wait_for_team()


def _elementwise(site: Site, stores: Stores) -> None:
    """A stage with no product: row by row, a few vectors at a time."""
    code, reductions = site.code, site.stage.reductions
    # Wide blocks hide latency, but the last one computes its unused vectors too.
    vectors = min(range(4, 0, -1), key=lambda n: -(-site.vectors // n) * (n + 1))
    roots = [node for node, _ in stores] + [node.operands[0] for node, _ in reductions]
    start, stop = site.share(site.count)
    with code.loop(stop, start=start) as row:
        totals = [Variable(Vector.of(code, _REDUCTIONS[node.kind][0])) for node, _ in reductions]
        with code.loop(-(-site.vectors // vectors)) as number:
            block = Block(site, row, number, vectors)
            values = block.evaluate(roots, block.spots(1), {})
            for counts in block.lane_counts():
                block.store(stores, block.spots(1), values, counts)
                for (node, _), total in zip(reductions, totals, strict=True):
                    neutral, combine = _REDUCTIONS[node.kind]
                    parts = zip(values[node.operands[0]], counts, strict=True)
                    inside = (Mask.first(code, n).choose(part, neutral) for part, n in parts if n)
                    total.value = combine(total.value, reduce(combine, inside))
        for (node, place), total in zip(reductions, totals, strict=True):
            total.value.fold(_REDUCTIONS[node.kind][1]).store(site.address(place, row))


def _unpacked_sum(site: Site) -> None:
    """Start one sum from its addend, then add products that read the caller's weights."""
    (node,), stores = site.stage.sums, site.stage.stores
    place = dict(stores)[node]
    # The other stores are of parts of the addend, which later stages use too.
    _elementwise(site, [(node.operands[0] if x is node else x, at) for x, at in stores])
    site.context.wait_for_team()
    code, operands = site.code, direct.Operands.local(site.code)

    def rows(place: Place) -> tuple[Integer, Integer]:
        first = site.address(place, code.integer(0))
        return first, site.address(place, code.integer(1)) - first

    operands.count, operands.member, operands.team = (
        site.count,
        site.context.member,
        site.context.team,
    )
    operands.result, operands.result_stride = rows(place)
    for factor, view in zip(node.operands[1:], node.views, strict=True):
        operands.left, operands.left_stride = rows(site.stage.factors[factor])
        weight = code.load(site.context.weights + view.slot * WORD)
        direct.add_product(code, operands, weight, view)
