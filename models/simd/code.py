"""Write one function of vector code.

The Python that uses a `Code` runs once, and leaves instructions behind. So `for row in range(4)` repeats its body four
times in the function, while `for row in code.loop(4)` leaves a loop.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from prestomap.models.simd.cpus import Cpu
from prestomap.models.simd.values import BYTE, FLOAT, INDEX, WORD, Array, Index, Value, byte_size

FUNCTION = "run"
CACHE_LINE = 64
_POINTER = ir.PointerType()
_ELEMENTS = {"float32": FLOAT, "int32": WORD, "int64": INDEX}


class Variable:
    """A value that a loop changes."""

    def __init__(self, builder: ir.IRBuilder, initial: Value) -> None:
        self._builder = builder
        with builder.goto_entry_block():
            self._slot = builder.alloca(initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.raw, self._slot)


class Code:
    """The function takes three addresses: of a list of its arguments', of a list of its tables', and of its scratch.

    Attributes:
        floats: With `words`, the types of this CPU's vectors.
    """

    def __init__(self, cpu: Cpu) -> None:
        self.cpu = cpu
        self.floats = ir.VectorType(FLOAT, cpu.lanes)
        self.words = ir.VectorType(WORD, cpu.lanes)
        self.tables: list[NDArray[Any]] = []
        self.scratch_bytes = 0
        self._argument_count = 0
        self._module = ir.Module()
        self._function = ir.Function(self._module, ir.FunctionType(ir.VoidType(), [_POINTER] * 3), FUNCTION)
        self._builder = ir.IRBuilder(self._function.append_basic_block())
        body = self._function.append_basic_block()
        self._builder.branch(body)
        self._builder.position_at_end(body)

    def finish(self) -> str:
        """In LLVM's language. It depends on the tables' shapes, and not on what they hold."""
        self._builder.ret_void()
        return str(self._module)

    def argument(self, element: ir.Type, *shape: Index) -> Array:
        """The next of the arrays that each call is given."""
        self._argument_count += 1
        return self._listed(self._function.args[0], self._argument_count - 1, element, shape)

    def table(self, array: NDArray[Any]) -> Array:
        """An array that is the same in every call."""
        self.tables.append(np.ascontiguousarray(array))
        return self._listed(self._function.args[1], len(self.tables) - 1, _ELEMENTS[array.dtype.name], array.shape)

    def scratch(self, element: ir.Type, *shape: int) -> Array:
        """Memory for one call."""
        memory = Array(self._builder, self._function.args[2], BYTE, (0,))
        with self._builder.goto_entry_block():
            array = memory.starting(self.scratch_bytes).view(element, *shape)
        self.scratch_bytes += -(-byte_size(element, shape) // CACHE_LINE) * CACHE_LINE
        return array

    def _listed(self, addresses: Any, number: int, element: ir.Type, shape: tuple[Index, ...]) -> Array:
        with self._builder.goto_entry_block():
            address = Array(self._builder, addresses, _POINTER, (0,))[number]
        return Array(self._builder, address.raw, element, shape)

    def constant(self, kind: ir.Type, value: float | list[int]) -> Value:
        return Value(self._builder, ir.Constant(kind, value))

    def variable(self, initial: Value) -> Variable:
        return Variable(self._builder, initial)

    def loop(self, stop: Index, start: Index = 0, step: int = 1) -> Iterator[Value]:
        """As `range`. LLVM does not unroll it."""
        counter = self.variable(self.constant(INDEX, 0) + start)
        for _ in self.while_below(counter, stop):
            index = counter.value
            yield index
            counter.value = index + step

    def while_below(self, variable: Variable, limit: Index) -> Iterator[None]:
        test = self._function.append_basic_block()
        body = self._function.append_basic_block()
        after = self._function.append_basic_block()
        self._builder.branch(test)

        self._builder.position_at_end(test)
        self._builder.cbranch((variable.value < limit).raw, body, after)

        self._builder.position_at_end(body)
        yield
        self._builder.branch(test)
        self._builder.position_at_end(after)
