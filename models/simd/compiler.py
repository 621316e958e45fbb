"""Turn a function of vector code into machine code, keep that on disk, and call it."""

import ctypes
import threading
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding as llvm
from numpy.typing import NDArray

from prestomap.models.cache import cached
from prestomap.models.simd.code import CACHE_LINE, FUNCTION, Code
from prestomap.models.simd.cpus import Cpu, host_architecture

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_one_at_a_time = threading.Lock()


class Function:
    """Several threads may call it at once, and it releases Python's lock."""

    def __init__(self, code: Code) -> None:
        self._tables = code.tables
        self._table_addresses = _addresses(*code.tables)
        self._scratch_bytes = code.scratch_bytes
        with _one_at_a_time:
            # The machine code lives as long as its engine.
            self._engine = _loaded(code.finish(), code.cpu)
            self._run = _SIGNATURE(self._engine.get_function_address(FUNCTION))

    def __call__(self, *arguments: NDArray[Any]) -> None:
        """Each is contiguous, and has the type and shape that the code took it for."""
        scratch = np.zeros(self._scratch_bytes + CACHE_LINE, np.uint8)
        aligned = scratch.ctypes.data + -scratch.ctypes.data % CACHE_LINE
        self._run(_addresses(*arguments), self._table_addresses, aligned)


def _addresses(*arrays: NDArray[Any]) -> Any:
    return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))


@cache
def _loaded(source: str, cpu: Cpu) -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(cpu))
    engine.add_object_file(llvm.ObjectFileRef.from_data(_kept_or_compiled(source, cpu)))
    engine.finalize_object()
    return engine


def _kept_or_compiled(source: str, cpu: Cpu) -> bytes:
    recipe = repr((source, cpu, _triple(cpu), _model(cpu), llvm.llvm_version_info))
    return cached("kernels", recipe.encode(), lambda: compile_for(cpu, source))


def compile_for(cpu: Cpu, source: str) -> bytes:
    """An object file, for any kind of CPU."""
    machine = _machine(cpu)
    module = llvm.parse_assembly(source)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    # The code is vectorised and unrolled as it is written.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = False
    options.loop_interleaving = False
    options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def _machine(cpu: Cpu) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in cpu.features)
    target = llvm.Target.from_triple(_triple(cpu))
    return target.create_target_machine(_model(cpu), features, opt=3, jit=True)


def _triple(cpu: Cpu) -> str:
    is_native = cpu.architecture == host_architecture()
    return llvm.get_process_triple() if is_native else f"{cpu.architecture}-unknown-linux-gnu"


def _model(cpu: Cpu) -> str:
    """What LLVM tunes for, or else its plainest."""
    return "x86-64-v3" if cpu.has("avx2") else ""
