"""The kinds of CPU that code is made for."""

from dataclasses import dataclass

from llvmlite import binding as llvm


@dataclass(frozen=True)
class Cpu:
    """
    Attributes:
        architecture: As LLVM names it, and `features` too.
        lanes: The 32-bit words in a vector.
        tile_rows: With `tile_vectors`, the size of the piece of a matrix product that is summed in registers.
    """

    name: str
    architecture: str
    features: tuple[str, ...]
    lanes: int
    tile_rows: int
    tile_vectors: int

    def has(self, *alternatives: str) -> bool:
        return any(feature in self.features for feature in alternatives)


_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# The best first.
CPUS = (
    Cpu("AVX-512 BF16", "x86_64", (*_AVX512, "avx512vnni", "avx512bf16"), lanes=16, tile_rows=8, tile_vectors=2),
    Cpu("AVX-512 VNNI", "x86_64", (*_AVX512, "avx512vnni"), lanes=16, tile_rows=8, tile_vectors=2),
    Cpu("AVX-512", "x86_64", _AVX512, lanes=16, tile_rows=8, tile_vectors=2),
    Cpu("AVX2 VNNI", "x86_64", (*_AVX2, "avxvnni"), lanes=8, tile_rows=4, tile_vectors=2),
    Cpu("AVX2", "x86_64", _AVX2, lanes=8, tile_rows=4, tile_vectors=2),
    Cpu("NEON dot product", "aarch64", ("neon", "dotprod"), lanes=4, tile_rows=4, tile_vectors=4),
    Cpu("NEON", "aarch64", ("neon",), lanes=4, tile_rows=4, tile_vectors=4),
)


def host_architecture() -> str:
    return str(llvm.get_process_triple()).partition("-")[0].replace("arm64", "aarch64")


def plain_host() -> Cpu:
    """This machine, whatever it is, for code without vectors."""
    return Cpu("plain", host_architecture(), (), lanes=1, tile_rows=1, tile_vectors=1)


def host_kinds() -> list[Cpu]:
    """Those whose code this machine can run, the best first."""
    if llvm.get_process_triple().startswith("arm64-apple"):  # LLVM lists no features there, and all have these.
        features = {"neon", "dotprod"}
    else:
        features = {name for name, is_present in llvm.get_host_cpu_features().items() if is_present}
    return [cpu for cpu in CPUS if cpu.architecture == host_architecture() and features.issuperset(cpu.features)]
