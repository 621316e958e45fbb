"""Other CPUs' instructions in plain vector arithmetic, from their makers' manuals, so that their code runs anywhere."""

from prestomap.models.simd.values import BYTE, FLOAT, HALF_WORD, WORD, Value


def _every(vector, step, first):
    return vector.shuffled(vector, range(first, vector.lanes, step))


def _sums(products, count):
    parts = [_every(products, count, first) for first in range(count)]
    return sum(parts[1:], parts[0])


def _unsigned(vector):
    return vector.bits_as(BYTE).to(WORD) & 255


def _signed(vector, element):
    return vector.bits_as(element).to(WORD)


def _saturated_pairs(inputs, weights):
    return _sums(_unsigned(inputs) * _signed(weights, BYTE), 2).at_least(-(2**15)).at_most(2**15 - 1).to(HALF_WORD)


def _bfloat16(sums, left, right):
    for half in (lambda words: (words >> 16) << 16, lambda words: words << 16):
        sums = half(left).bits_as(FLOAT).times_plus(half(right).bits_as(FLOAT), sums)
    return sums


INSTRUCTIONS = {
    "pmadd.ub.sw": _saturated_pairs,
    "pmaddubs": _saturated_pairs,
    "pmadd.wd": lambda left, right: _sums(left.to(WORD) * right.to(WORD), 2),
    "pmaddw.d": lambda left, right: _sums(left.to(WORD) * right.to(WORD), 2),
    "vpdpwssd": lambda sums, left, right: sums + _sums(_signed(left, HALF_WORD) * _signed(right, HALF_WORD), 2),
    "vpdpbusd": lambda sums, inputs, weights: sums + _sums(_unsigned(inputs) * _signed(weights, BYTE), 4),
    "sdot": lambda sums, left, right: sums + _sums(left.to(WORD) * right.to(WORD), 4),
    "dpbf16ps": _bfloat16,
}


def emulate(monkeypatch, host):
    """From now on, code for any CPU is compiled for this one."""
    call = Value.call

    def emulated(self, intrinsic, *others, element=None):
        for name, instruction in INSTRUCTIONS.items():
            if name in intrinsic:
                return instruction(self, *others)
        return call(self, intrinsic, *others, element=element)

    from prestomap.models.simd import compiler

    loaded = compiler._loaded
    monkeypatch.setattr(Value, "call", emulated)
    monkeypatch.setattr(compiler, "_loaded", lambda source, cpu: loaded(source, host))
