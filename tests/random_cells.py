"""Cells drawn at random from every primitive, and calls to run them with."""

import math
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import optree
from support import normal

import recurra as rc

# Each is finite for finite operands, and has the derivative that finite differences see.
UNARY = [
    *(rc.tanh, rc.sigmoid, rc.erf, rc.relu, rc.softmax, rc.layer_norm, abs),
    lambda x: rc.exp(-abs(x)),
    lambda x: rc.expm1(rc.minimum(x, 1)),
    lambda x: rc.log(abs(x) + 0.5),
    lambda x: rc.log1p(x * x),
    lambda x: rc.sqrt(x * x + 0.25),
    lambda x: rc.straight_through(x + 0.5, x),
]
BINARY = [
    *(np.add, np.subtract, np.multiply, rc.maximum, rc.minimum),
    lambda x, y: x / (1 + y * y),
    lambda x, y: (1 + abs(x)) ** rc.softsign(y),
    lambda x, y: rc.where(x > 0.1, x, y),
    lambda x, y: (x <= 0.2) * y + x,
    lambda x, y: (rc.maximum(x, 0.3) == x) * y - x,
    lambda x, y: (rc.relu(y - 0.1) != 0) + x,
]


class Draft:
    """One tracing of a random cell: its choices, and the rows that it has so far."""

    def __init__(self, seed, params, rows, widest):
        self.random, self.params, self.rows = np.random.default_rng(seed), params, rows
        self.given = rows.copy()
        self.widest, self.names, self.used = widest, map("w{}".format, count()), {}

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def width(self):
        """Often that of another row, since work of one width shares a stage."""
        return self.pick([len(self.pick(self.rows)), draw_width(self.random, self.widest)])

    def stored(self, *shape):
        """A run of one flat parameter, or an array of its own. It may be tied to another use."""
        if shape in self.used and self.pick([0, 0, 1]):
            return self.used[shape]
        if isinstance(self.params, dict):
            self.used[shape] = self.params.setdefault(next(self.names), np.zeros(shape))
        else:
            start = self.random.integers(len(self.params) - math.prod(shape))
            self.used[shape] = self.params[start:][: math.prod(shape)].reshape(shape)
        return self.used[shape]

    def matrix(self, depth, width, kind=None):
        match self.random.integers(14) if kind is None else kind:
            case 0:
                return self.stored(depth, 2) @ self.stored(2, width)
            case 1:
                return rc.tanh(self.stored(width, depth).T) * self.stored(1, width)
            case 2:
                whole = self.stored(depth, width)
                return whole - rc.mean(whole, 0) / 2 + rc.max(whole, 1) / 8
            case 3:
                return self.stored(depth + 1, width + 2)[1:, 1:-1]
            case 4:
                return self.stored(depth, width)[::-1, ::-1]
            case 5 | 6 | 7 | 8:
                return self.stored(width, depth).T
        return self.stored(depth, width)

    def multiply(self, row, width, kind=None):
        return row @ self.matrix(len(row), width, kind)

    def fit(self, row, width):
        if len(row) > width and self.pick([0, 1]):
            return row[self.random.integers(len(row) - width + 1) :][:width]
        return row if len(row) == width else self.multiply(row, width)

    def apply(self, operation, a, b):
        if operation in UNARY:
            return operation(a)
        if operation in BINARY:
            return operation(a, self.fit(b, self.pick([len(a), len(a), 1])))
        return operation(self, a, b)

    def affine(self, a, b):
        width = self.width()
        return self.multiply(a, width) + self.multiply(b, width) + self.stored(width)

    def gates(self, a, b):
        parts = self.pick([2, 3])
        width = min(len(b), self.widest // parts + 1)
        *others, last = rc.split(self.multiply(a, parts * width), parts)
        self.rows += others
        return last * others[0]

    def shared_sums(self, a, b):
        """Sums with terms in common, of which the parts are used alone too."""
        width = self.width()
        products = [self.multiply(each, width) for each in (a, b)]
        terms = [self.stored(width), self.stored(width)]
        others = [self.stored(1), 0.25, *[row for row in self.rows if len(row) == width][-2:]]
        terms += [self.pick(others) for _ in range(self.pick([0, 1, 2]))]
        shared = self.pick(terms) + self.pick(terms)
        choices = [terms, terms, terms, terms[1:], [shared], products]
        first, second = (sum(self.pick(choices), each) for each in products)
        self.rows += [first, self.pick([second, *products])]
        combine = self.pick([np.add, np.subtract, np.multiply])
        return combine(rc.softsign(first), second * self.pick([1, shared, *terms]))

    def overlaps(self, a, b):
        """Slices that straddle a join and each other."""
        whole = self.pick([rc.identity, rc.softsign])(rc.concatenate([a, b, a]))
        width = min(self.width(), len(whole))
        first, second = (
            whole[at:][:width] for at in self.random.integers(0, len(whole) - width + 1, 2)
        )
        return first - rc.softsign(second)

    def next_state(self, old):
        match self.random.integers(8):
            case 0:
                return self.pick([row for row in self.given if len(row) == len(old)])
            case 1:
                return 0.5 * old + rc.softsign(self.fit(self.rows[-1], len(old)))
        squash = self.pick([rc.tanh, rc.softsign, rc.hard_tanh])
        return squash(self.fit(self.pick(self.rows[-3:]), len(old)))


SHAPING = [
    Draft.affine,
    Draft.gates,
    Draft.shared_sums,
    Draft.overlaps,
    lambda draft, a, b: rc.concatenate([a, b])[: draft.widest],
    lambda draft, a, b: a[draft.random.integers(len(a)) :][: draft.width()],
    lambda draft, a, b: b + rc.sum(a * draft.stored(len(a))),
    lambda draft, a, b: b * rc.max(rc.concatenate([a, b]) if draft.pick([0, 1]) else a),
    lambda draft, a, b: draft.multiply(a, draft.width(), kind=0),
    lambda draft, a, b: draft.multiply(a, draft.width(), kind=1),
]
OPERATIONS = UNARY + BINARY + SHAPING


def draw_width(random, widest):
    """Often one, or next to a whole number of vectors."""
    near = 2 ** random.integers(2, 9) + random.integers(-1, 2)
    options = [1, near, near, *random.integers(1, widest + 1, 3)]
    return int(random.choice([each for each in options if each <= widest]))


def random_nest(random, leaves):
    if len(leaves) < 2 and random.random() < 0.7:
        return leaves[0] if leaves else None
    cut = random.integers(len(leaves) + 1)
    first, second = (random_nest(random, part) for part in (leaves[:cut], leaves[cut:]))
    return (first, second) if random.random() < 0.5 else {"z": first, "a": second}


def random_cell(seed, most_operations=5, widest=40):
    """A cell for any nests of rows, which makes the same choices each time that it is traced.

    Its params are one flat array, or a dict, to which it adds the arrays that are missing.
    Consecutive seeds end in each of the operations in turn.
    """

    def cell(params, x, state, static=None):
        draft = Draft(seed, params, optree.tree_leaves((static, x, state)), widest)
        rows, pick = draft.rows, draft.pick
        drawn = [
            pick(pick([UNARY, BINARY, SHAPING, SHAPING]))
            for _ in range(pick(range(most_operations)))
        ]
        unread = rows[:-1]
        for operation in (*drawn, OPERATIONS[seed % len(OPERATIONS)]):
            is_unary = operation in UNARY
            other = unread.pop() if unread and not is_unary else pick(rows)
            rows.append(draft.apply(operation, pick([rows[-1], *rows[-2:]]), other))
        last = rows[-1]
        if unread:
            rows.append(last + draft.fit(pick(unread), len(last)))
        state = optree.tree_map(draft.next_state, state)
        more = [pick([*rows, *optree.tree_leaves(state)]) for _ in range(pick([0, 0, 1, 2]))]
        return random_nest(draft.random, [last, *more]), state

    return cell


class Call(NamedTuple):
    """`values` has an entry for each field of `Gradients`, with ragged rows as plain arrays."""

    cell: Callable[..., Any]
    values: dict[str, Any]
    options: dict[str, Any]
    offsets: np.ndarray | None
    live: np.ndarray  # Which rows are computed. The inputs of the others are NaN.
    batch: int
    is_large: bool

    @property
    def owners(self):
        """The sequence that each row is in."""
        sequences = np.arange(self.batch)
        if self.offsets is not None:
            return np.repeat(sequences, np.diff(self.offsets))
        along = sequences[:, None] if "batch_first" in self.options else sequences
        return np.broadcast_to(along, self.live.shape)

    def arguments(self, values=None):
        """Those of `scan`, after the cell, and its keywords."""
        params, inputs, state, static, reset_state = map((values or self.values).get, FIELDS)
        if self.offsets is not None:
            inputs = optree.tree_map(lambda rows: rc.Ragged(rows, self.offsets), inputs)
        optional = {"static": static, "reset_state": reset_state}
        given = {name: nest for name, nest in optional.items() if nest is not None}
        return (params, inputs, state), self.options | given

    def run(self, function, values=None, **more):
        arguments, options = self.arguments(values)
        return function(self.cell, *arguments, **options, **more)


FIELDS = rc.Gradients._fields


def is_deep(seed):
    """Whether rows may be so wide that, for small caches, their products are cut into blocks."""
    return seed % 64 == 33


def random_call(seed):
    """In float64, with numbers that float32 holds exactly."""
    random = np.random.default_rng([seed, 1])
    is_large = seed % 16 == 7

    def chance(probability):
        return bool(random.random() < probability)

    def numbers(shape, scale=1.0):
        return normal(random, shape, np.float32, scale).astype(np.float64)

    def rows(least, most, leading):
        widths = [draw_width(random, widest) for _ in range(random.integers(least, most + 1))]
        widths[:1] = [random.integers(65, widest)] if is_large and widths else widths[:1]
        return random_nest(random, [numbers((*leading(), width)) for width in widths] or [None])

    def per_sequence():
        return (batch,) if chance(0.75) else ()

    widest = 200 if is_large else random.choice([4, 12, 20, 40, 80])
    if is_deep(seed):
        widest = 700
    steps = random.integers(8, 16) if is_large else random.choice([1, 2, 3, 5, 9, 20])
    batch = random.integers(30, 80) if is_large else random.choice([1, 2, 3, 5, 7, 13, 18, 67])
    layout = random.choice(["time", "batch", "ragged", "generated"], p=[0.4, 0.25, 0.3, 0.05])
    options, offsets = {"reverse": chance(0.4)}, None
    lengths = random.integers(0, steps + 1, batch)
    live = np.ones((steps, batch), bool)
    if layout == "ragged":
        offsets, live = np.cumsum([0, *lengths]), np.ones(lengths.sum(), bool)
    elif chance(0.5):
        options["lengths"] = lengths.astype(random.choice(["int32", "int64"]))
        live = np.arange(steps)[:, None] < lengths
    if layout == "batch":
        options["batch_first"], live = True, live.T
    if chance(0.4):
        options["mask"] = random.random(live.shape) < random.choice([0.3, 0.8, 0.95])
        live = live & options["mask"]
    if chance(0.5):
        options["resets"] = random.random(live.shape) < 0.25

    values = dict.fromkeys(FIELDS)
    if layout == "generated":
        options["steps"] = int(steps)
        values["state"] = rows(1, 2, lambda: (batch,))
    else:
        values["inputs"] = rows(1, random.choice([1, 3]), lambda: live.shape)
        values["state"] = rows(chance(0.9), random.choice([1, 3]), per_sequence)
    for leaf in optree.tree_leaves(values["inputs"]):
        leaf[~live] = np.nan
    if chance(0.25):
        values["static"] = rows(1, 2, per_sequence)
    if "resets" in options and chance(0.6):
        fresh = optree.tree_map(lambda x: numbers((*per_sequence(), x.shape[-1])), values["state"])
        values["reset_state"] = fresh

    cell = random_cell(seed, random.choice([2, 3, 4, 10], p=[0.3, 0.4, 0.25, 0.05]), widest)
    if widest <= 40 and chance(0.3):
        values["params"] = numbers(4000, widest**-0.5)
    else:
        shapes, samples = {}, [values[name] for name in ("inputs", "state", "static")]
        cell(shapes, *optree.tree_map(lambda x: np.zeros(x.shape[-1]), samples))
        values["params"] = {
            name: numbers(x.shape, max(x.shape) ** -0.5) for name, x in shapes.items()
        }
    return Call(cell, values, options, offsets, live, batch, is_large)
