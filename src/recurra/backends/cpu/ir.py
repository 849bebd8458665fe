"""A thin typed layer over LLVM IR text: integers with operators, and control flow as `with`.

Every scalar is a 64-bit integer, addresses included. Mutable values are stack slots, which LLVM
turns into registers.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import Generic, NamedTuple, Protocol, Self, TypeAlias, TypeVar

from recurra.arrays import DType
from recurra.backends.cpu.target import Target, is_windows

WORD = 8

Result = TypeVar("Result")


class Module:
    """The functions of one object file, for one target and one float type."""

    def __init__(self, target: Target, dtype: DType) -> None:
        self.target, self.dtype = target, dtype
        self.itemsize = dtype.itemsize
        self.lanes = target.vector_bytes // dtype.itemsize
        self.convention = "win64cc" if target.architecture == "x86_64" and is_windows() else "ccc"
        self.declarations: dict[str, None] = {}
        self._definitions: dict[str, str] = {}

    @contextmanager
    def function(self, name: str, arguments: int) -> Iterator[Code]:
        """Define a function of some integers. Its value is zero unless it calls `leave`."""
        code = Code(self, arguments)
        yield code
        code.leave(0)
        parameters = ", ".join(f"i64 {each}" for each in code.arguments)
        body = "\n".join([*code.slots, *code.lines, "unreachable"])
        head = f"define dso_local {self.convention} i64 @{name}({parameters}) #0"
        self._definitions[name] = f"{head} {{\n{body}\n}}"

    def __contains__(self, name: str) -> bool:
        return name in self._definitions

    def __str__(self) -> str:
        bits = self.target.vector_bytes * 8
        # Without realignment every spilled vector straddles two cache lines. Without probes a large
        # frame could step over the stack's guard page, by which Windows also grows a stack.
        stack = '"stackrealign" "probe-stack"="inline-asm"'
        attributes = f'attributes #0 = {{ nounwind {stack} "min-legal-vector-width"="{bits}" }}'
        return "\n".join([*self.declarations, *self._definitions.values(), attributes])


class Code:
    """The body of one function, written from top to bottom."""

    def __init__(self, module: Module, arguments: int) -> None:
        self.module = module
        self.arguments = [Integer(self, f"%argument{i}") for i in range(arguments)]
        self.slots: list[str] = []
        self.lines: list[str] = []
        self._count = 0
        # Pure results that the current block may reuse: those of the blocks around it.
        self._known: ChainMap[str, str] = ChainMap()

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def effect(self, instruction: str) -> str:
        """Emit an instruction whose result may differ each time, such as a load."""
        name = self.fresh("%v")
        self.lines.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        name = self._known.get(instruction)
        if name is None:
            name = self._known[instruction] = self.effect(instruction)
        return name

    def intrinsic(self, result: str, name: str, *arguments: tuple[str, object]) -> str:
        kinds = ", ".join(kind for kind, _ in arguments)
        self.module.declarations[f"declare {result} @llvm.{name}({kinds})"] = None
        call = f"call {result} @llvm.{name}({', '.join(f'{k} {v}' for k, v in arguments)})"
        if result != "void":
            return self.effect(call)
        self.lines.append(call)
        return ""

    def side_by_side(self, jobs: Iterable[Callable[[], Result]]) -> list[Result]:
        """Emit independent runs of vector arithmetic with their instructions taken in turn."""
        lines, strands, results = self.lines, [], []
        for job in jobs:
            self.lines = []
            results.append(job())
            strands.append(self.lines)
        self.lines = lines
        lines.extend(line for turn in zip_longest(*strands) for line in turn if line)
        return results

    def integer(self, value: Index) -> Integer:
        return value if isinstance(value, Integer) else Integer(self, None, value)

    def pointer(self, address: Integer) -> str:
        base = self.pure(f"inttoptr i64 {address.base} to ptr")
        if not address.offset:
            return base
        return self.pure(f"getelementptr i8, ptr {base}, i64 {address.offset}")

    def load(self, address: Integer, bits: int = 64) -> Integer:
        value = self.effect(f"load i{bits}, ptr {self.pointer(address)}")
        return Integer(self, value if bits == 64 else self.pure(f"sext i{bits} {value} to i64"))

    def store(self, address: Integer, value: Index, bits: int = 64) -> None:
        narrow = value if bits == 64 else self.pure(f"trunc i64 {value} to i{bits}")
        self.lines.append(f"store i{bits} {narrow}, ptr {self.pointer(address)}")

    def observe(self, address: Integer) -> Integer:
        """Load a word, and see all that was written before another thread published it."""
        pointer = self.pointer(address)
        return Integer(self, self.effect(f"load atomic i64, ptr {pointer} acquire, align {WORD}"))

    def publish(self, address: Integer, value: Index) -> None:
        pointer = self.pointer(address)
        self.lines.append(f"store atomic i64 {value}, ptr {pointer} release, align {WORD}")

    def store_ramp(self, address: Integer, start: Integer, step: int, count: int) -> None:
        """Store start, start + step and so on, with vector instructions."""
        kind = f"<{count} x i64>"
        first = self.effect(f"insertelement {kind} poison, i64 {start}, i32 0")
        same = self.effect(
            f"shufflevector {kind} {first}, {kind} poison, <{count} x i32> zeroinitializer"
        )
        steps = ", ".join(f"i64 {i * step}" for i in range(count))
        ramp = self.effect(f"add {kind} {same}, <{steps}>")
        self.lines.append(f"store {kind} {ramp}, ptr {self.pointer(address)}, align {WORD}")

    def stack(self, size: Index) -> Integer:
        """The address of some bytes that last until the function returns.

        Those of a fixed size are part of its frame, so each turn of a loop gets the same ones.
        """
        slot, lines = self.fresh("%slot"), self.slots if isinstance(size, int) else self.lines
        lines.append(f"{slot} = alloca i8, i64 {size}, align 16")
        return Integer(self, self.effect(f"ptrtoint ptr {slot} to i64"))

    def address_of(self, function: str) -> Integer:
        return Integer(self, self.pure(f"ptrtoint ptr @{function} to i64"))

    def call(self, function: str | Integer, *arguments: Index) -> Integer:
        callee = f"@{function}" if isinstance(function, str) else self.pointer(function)
        listed = ", ".join(f"i64 {each}" for each in arguments)
        return Integer(self, self.effect(f"call {self.module.convention} i64 {callee}({listed})"))

    def leave(self, value: Index = 0) -> None:
        self.lines += [f"ret i64 {value}", f"{self.fresh('after')}:"]

    def prefetch(self, address: Integer, level: int = 1) -> None:
        # For reading, into that level of cache, as data.
        options = (("i32", each) for each in (0, 4 - level, 1))
        self.intrinsic("void", "prefetch.p0", ("ptr", self.pointer(address)), *options)

    def require(self, test: Flag, otherwise: Index = 0) -> None:
        """Leave with that value unless the test holds."""
        with self.when(~test):
            self.leave(otherwise)

    def choose(self, test: Flag, chosen: Index, otherwise: Index) -> Integer:
        return Integer(self, self.pure(f"select i1 {test.name}, i64 {chosen}, i64 {otherwise}"))

    def counter(self, start: Index) -> Variable[Integer]:
        return Variable(self.integer(start))

    @contextmanager
    def _block(self, label: str, after: str) -> Iterator[None]:
        self.lines.append(f"{label}:")
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self.lines.append(f"br label %{after}")

    @contextmanager
    def when(self, test: Flag) -> Iterator[None]:
        body, after = self.fresh("then"), self.fresh("after")
        self.lines.append(f"br i1 {test.name}, label %{body}, label %{after}")
        with self._block(body, after):
            yield
        self.lines.append(f"{after}:")

    def either(self, test: Flag) -> Iterator[bool]:
        """`for holds in code.either(test)` emits its body twice, once for each outcome."""
        yes, no, after = self.fresh("then"), self.fresh("else"), self.fresh("after")
        self.lines.append(f"br i1 {test.name}, label %{yes}, label %{no}")
        for label in (yes, no):
            with self._block(label, after):
                yield label is yes
        self.lines.append(f"{after}:")

    @contextmanager
    def repeat(self, test: Callable[[], Flag]) -> Iterator[None]:
        """A while loop. The test is emitted twice, so that an iteration takes one jump."""
        body, after = self.fresh("loop"), self.fresh("after")
        self.lines.append(f"br i1 {test().name}, label %{body}, label %{after}")
        with self._block(body, after):
            yield
            self.lines += [f"br i1 {test().name}, label %{body}, label %{after}"]
            self.lines += [f"{self.fresh('unused')}:"]
        self.lines.append(f"{after}:")

    @contextmanager
    def loop(self, stop: Index, *, start: Index = 0, step: Index = 1) -> Iterator[Integer]:
        """Count up, as `range` does."""
        known = isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)
        if known and start < stop <= start + step:
            yield self.integer(start)
            return
        counter = self.counter(start)
        with self.repeat(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    def blocks(self, total: int, size: int) -> Iterator[tuple[Integer, int]]:
        """The (start, size) of each block of a range: the full ones in a loop, then the rest."""
        full = total - total % size
        if full:
            with self.loop(full, step=size) as start:
                yield start, size
        if total > full:
            yield self.integer(full), total - full


class Flag(NamedTuple):
    code: Code
    name: str

    def __and__(self, other: Flag) -> Flag:
        return Flag(self.code, self.code.pure(f"and i1 {self.name}, {other.name}"))

    def __or__(self, other: Flag) -> Flag:
        return Flag(self.code, self.code.pure(f"or i1 {self.name}, {other.name}"))

    def __invert__(self) -> Flag:
        return Flag(self.code, self.code.pure(f"xor i1 {self.name}, true"))

    def __bool__(self) -> bool:
        raise TypeError("a run-time flag has no value yet; use code.when")


class Integer:
    """`base + offset`. The constant is kept apart so that it ends up in addressing modes."""

    __slots__ = ("base", "code", "offset")
    kind = "i64"

    def __init__(self, code: Code, base: str | None, offset: int = 0) -> None:
        self.code, self.base, self.offset = code, base, offset

    def __str__(self) -> str:
        if self.base is None:
            return str(self.offset)
        return self.code.pure(f"add i64 {self.base}, {self.offset}") if self.offset else self.base

    def named(self, name: str) -> Integer:
        return Integer(self.code, name)

    def _binary(self, operation: str, other: Index) -> Integer:
        return self.named(self.code.pure(f"{operation} i64 {self}, {other}"))

    def _compare(self, operation: str, other: Index) -> Flag:
        return Flag(self.code, self.code.pure(f"icmp {operation} i64 {self}, {other}"))

    def __add__(self, other: Index) -> Integer:
        other = self.code.integer(other)
        base = self.base or other.base
        if self.base and other.base:
            base = self.code.pure(f"add i64 {self.base}, {other.base}")
        return Integer(self.code, base, self.offset + other.offset)

    def __mul__(self, other: Index) -> Integer:
        if isinstance(other, Integer):
            return self._binary("mul", other)
        base = self.base and self.code.pure(f"mul i64 {self.base}, {other}")
        return Integer(self.code, base, self.offset * other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Index) -> Integer:
        return self + -other if isinstance(other, int) else self._binary("sub", other)

    def __rsub__(self, other: int) -> Integer:
        return self.code.integer(other) - self

    def __floordiv__(self, other: Index) -> Integer:
        return self._binary("udiv", other)

    def __mod__(self, other: Index) -> Integer:
        return self._binary("urem", other)

    def __and__(self, other: Index) -> Integer:
        return self._binary("and", other)

    def __or__(self, other: Index) -> Integer:
        return self._binary("or", other)

    def __rshift__(self, other: Index) -> Integer:
        return self._binary("lshr", other)

    def __xor__(self, other: Index) -> Integer:
        return self._binary("xor", other)

    def __lt__(self, other: Index) -> Flag:
        return self._compare("slt", other)

    def __le__(self, other: Index) -> Flag:
        return self._compare("sle", other)

    def __gt__(self, other: Index) -> Flag:
        return self._compare("sgt", other)

    def __ge__(self, other: Index) -> Flag:
        return self._compare("sge", other)

    def __eq__(self, other: Index) -> Flag:  # type: ignore[override]
        return self._compare("eq", other)

    def __ne__(self, other: Index) -> Flag:  # type: ignore[override]
        return self._compare("ne", other)

    def at_most(self, other: Index) -> Integer:
        return self.code.choose(self < other, self, other)

    def divide_up(self, other: Index) -> Integer:
        return (self + other - 1) // other


Index: TypeAlias = Integer | int


class _Storable(Protocol):
    @property
    def code(self) -> Code: ...
    @property
    def kind(self) -> str: ...
    def named(self, name: str) -> Self: ...


Stored = TypeVar("Stored", bound=_Storable)


class Variable(Generic[Stored]):
    """A value that loops and branches can change."""

    def __init__(self, initial: Stored) -> None:
        self._model, self._code = initial, initial.code
        self._slot = self._code.fresh("%slot")
        self._code.slots.append(f"{self._slot} = alloca {initial.kind}")
        self.value = initial

    @property
    def value(self) -> Stored:
        return self._model.named(self._code.effect(f"load {self._model.kind}, ptr {self._slot}"))

    @value.setter
    def value(self, value: Stored) -> None:
        self._code.lines.append(f"store {value.kind} {value}, ptr {self._slot}")
