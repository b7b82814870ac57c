"""The CPU kernel's inner loops, as Numba intrinsics on explicit vectors that LLVM lowers for the host CPU.

A buffer is passed as an address and a dtype tag, which is a zero whose NumPy type encodes the dtype. After a change
here, update `cpu.SIMD_CHECKSUM`, or Numba keeps running the cached kernel.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils, registry
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

LANES = 32
PREFETCH_BYTES = 4096
# 2^f = 1 + f * polynomial(f) on [-1/2, 1/2], within 1e-7 relative; highest power first.
EXP2_COEFFICIENTS = (0.00132647088, 0.00967151147, 0.0555073378, 0.240222421, 0.693146978, 1.0)
# Adding this rounds to an integer, and leaves that integer plus float32's exponent bias in the lowest bits.
ROUNDING_BIAS = 1.5 * 2**23 + 127
# Each sum's initial lane value and cross-lane reduction. LLVM eliminates the sums that are unused.
SUMS = {
    "other_sum": (0.0, "fadd"),  # exp(diff) of the logits that differ from the offset, where diff = logit - offset
    "tie_count": (0.0, "fadd"),  # the number of logits that equal the offset
    "max_logit": (-math.inf, "fmax"),  # the largest logit that is not NaN
    "weighted_sum": (0.0, "fadd"),  # exp(diff) * diff
    "cross_sum": (0.0, "fadd"),  # target probability * diff
    "mass": (0.0, "fadd"),  # target probability
    "min_probability": (0.0, "fmin"),  # the most negative target probability, or 0
}
OTHER_SUM, TIE_COUNT, MAX_LOGIT, WEIGHTED_SUM, CROSS_SUM, MASS, MIN_PROBABILITY = range(len(SUMS))  # indices

DtypeTag = np.generic | None
type Value = ir.Value
type NumbaType = types.Type
Intrinsic = tuple[Signature, Callable[..., Value]]  # a signature, and the function that emits the code

_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_F32 = ir.FloatType()
_INTS = ir.VectorType(_I32, LANES)
_FLOATS = ir.VectorType(_F32, LANES)
_MASK = ir.VectorType(ir.IntType(1), LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)


@functools.cache
def get_dtype_tag(dtype: torch.dtype) -> np.generic:
    """Return the tag of `dtype`. Numba has no 16-bit floats, so bfloat16 is int16 and float16 is uint16."""
    triple, _, features = registry.cpu_target.target_context.codegen().magic_tuple()
    converts_float16 = triple.startswith(("arm64", "aarch64")) or "+f16c" in features
    if dtype == torch.float16 and not converts_float16:
        raise NotImplementedError("Expected a Numba CPU target with float16 conversion, but it lacks F16C.")
    zeros: dict[torch.dtype, np.generic] = {
        torch.float32: np.float32(0),
        torch.bfloat16: np.int16(0),
        torch.float16: np.uint16(0),
    }
    return zeros[dtype]


class _VectorBuilder:
    """Emits arithmetic on LANES float32 values in parallel."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder) -> None:
        self.context = context
        self.builder = builder

    def call(self, name: str, return_type: ir.Type, *arguments: Value, **options: object) -> Value:
        signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, arguments, **options)

    def splat(self, value: Value) -> Value:
        vector = ir.Constant(ir.VectorType(value.type, LANES), None)
        return self.builder.shuffle_vector(self.builder.insert_element(vector, value, _I32(0)), vector, _INTS(None))

    def multiply_add(self, *operands: Value) -> Value:
        return self.call(f"llvm.fmuladd.v{LANES}f32", _FLOATS, *operands)

    def maximum(self, first: Value, second: Value) -> Value:
        """Return the elementwise maximum, or `second` where either operand is NaN."""
        return self.builder.select(self.builder.fcmp_ordered(">", first, second), first, second)

    def minimum(self, first: Value, second: Value) -> Value:
        """Return the elementwise minimum, or `second` where either operand is NaN."""
        return self.builder.select(self.builder.fcmp_ordered("<", first, second), first, second)

    def compare_lanes(self, operator: str, index: Value) -> Value:
        """Return `lane <operator> index` for each lane."""
        return self.builder.icmp_signed(
            operator, _INTS(list(range(LANES))), self.splat(self.builder.trunc(index, _I32))
        )

    def reduce_lanes(self, reduction: str, values: Value) -> Value:
        operands = [_F32(0.0), values] if reduction == "fadd" else [values]  # LLVM's sum takes a value to start from
        return self.call(f"llvm.vector.reduce.{reduction}.v{LANES}f32", _F32, *operands, fastmath=("reassoc",))

    def get_pointer(self, address: Value, element_type: NumbaType, index: Value) -> Value:
        element = self.context.get_data_type(element_type)
        start = self.builder.gep(self.builder.inttoptr(address, element.as_pointer()), [index])
        return self.builder.bitcast(start, ir.VectorType(element, LANES).as_pointer())

    def load(
        self,
        address: Value,
        element_type: NumbaType,
        index: Value,
        in_bounds: Value = None,
        prefetch_distance: int = PREFETCH_BYTES,
    ) -> Value:
        """Load the lanes that are `in_bounds` as float32, and prefetch `prefetch_distance` bytes ahead."""
        builder = self.builder
        pointer = self.get_pointer(address, element_type, index)
        raw_type = ir.VectorType(self.context.get_data_type(element_type), LANES)
        prefetched_bytes = LANES * element_type.bitwidth // 8 if prefetch_distance else 0
        for line in range(0, prefetched_bytes, 64):
            prefetch_address = builder.gep(
                builder.bitcast(pointer, cgutils.voidptr_t), [_I64(prefetch_distance + line)]
            )
            self.call("llvm.prefetch.p0", ir.VoidType(), prefetch_address, _I32(0), _I32(3), _I32(1))
        name = f"llvm.masked.load.v{LANES}{raw_type.element.intrinsic_name}.p0"
        raw = self.call(name, raw_type, pointer, _I32(1), _MASK(1) if in_bounds is None else in_bounds, raw_type(None))
        if element_type == types.int16:  # a bfloat16 is the upper half of a float32
            return builder.bitcast(builder.shl(builder.zext(raw, _INTS), _INTS(16)), _FLOATS)
        if element_type == types.uint16:
            return builder.fpext(builder.bitcast(raw, _HALVES), _FLOATS)
        return raw

    def store(self, values: Value, address: Value, element_type: NumbaType, index: Value, in_bounds: Value) -> None:
        builder = self.builder
        raw_type = ir.VectorType(self.context.get_data_type(element_type), LANES)
        if element_type == types.int16:  # to the nearest, ties to even; a NaN must not round up into the sign
            bits = builder.bitcast(values, _INTS)
            half = builder.add(_INTS(0x7FFF), builder.and_(builder.lshr(bits, _INTS(16)), _INTS(1)))
            bits = builder.select(builder.fcmp_ordered("==", values, values), builder.add(bits, half), bits)
            values = builder.trunc(builder.lshr(bits, _INTS(16)), raw_type)
        elif element_type == types.uint16:
            values = builder.bitcast(builder.fptrunc(values, _HALVES), raw_type)
        name = f"llvm.masked.store.v{LANES}{raw_type.element.intrinsic_name}.p0"
        self.call(name, ir.VoidType(), values, self.get_pointer(address, element_type, index), _I32(1), in_bounds)

    def exp(self, diffs: Value) -> tuple[Value, Value, Value]:
        """Return two factors of the exponential, and the clamped diffs. It underflows to 0 and overflows to inf."""
        builder = self.builder
        floor = _FLOATS(-127 * math.log(2))
        ceiling = _FLOATS(128 * math.log(2))
        diffs = self.minimum(ceiling, self.maximum(floor, diffs))

        # exp(diff) = 2^integer * 2^fraction
        log2e = _FLOATS(math.log2(math.e))
        rounded = self.multiply_add(diffs, log2e, _FLOATS(ROUNDING_BIAS))
        fraction = self.multiply_add(diffs, log2e, builder.fsub(_FLOATS(ROUNDING_BIAS), rounded))
        power = _FLOATS(EXP2_COEFFICIENTS[0])
        for coefficient in EXP2_COEFFICIENTS[1:]:
            power = self.multiply_add(power, fraction, _FLOATS(coefficient))
        scale = builder.bitcast(builder.shl(builder.bitcast(rounded, _INTS), _INTS(23)), _FLOATS)  # 2^integer
        return power, scale, diffs

    def for_each_vector(self, length: Value, body: Callable[[Value, Value], None]) -> None:
        """Emit `body(column, in_bounds)` for each vector of `length` elements."""
        vectorized_length = self.builder.and_(length, _I64(-LANES))
        with cgutils.for_range_slice(self.builder, _I64(0), vectorized_length, _I64(LANES)) as (column, _):
            body(column, _MASK(1))
        with self.builder.if_then(self.builder.icmp_signed("<", vectorized_length, length)):
            body(vectorized_length, self.compare_lanes("<", self.builder.sub(length, vectorized_length)))

    def align_stack(self) -> None:
        """Align the stack frame to a cache line, by passing an aligned variable to an empty assembly statement.

        LLVM does not align the vectors that it spills. At some stack addresses, that halves the speed of a loop.
        """
        variable = cgutils.alloca_once(self.builder, _I32)
        variable.align = 64
        self.builder.asm(ir.FunctionType(ir.VoidType(), [variable.type]), "", "r", [variable], side_effect=True)

    def allocate_sums(self) -> dict[str, Value]:
        self.align_stack()  # the sums do not fit in the registers of AVX2
        return {name: cgutils.alloca_once_value(self.builder, _FLOATS(start)) for name, (start, _) in SUMS.items()}

    def add_terms(
        self, sums: dict[str, Value], logits: Value, logit_offsets: Value, targets: Value, in_bounds: Value
    ) -> None:
        """Accumulate one vector of logits into `sums`."""
        builder = self.builder
        old = {name: builder.load(slot) for name, slot in sums.items()}
        diffs = builder.fsub(logits, logit_offsets)
        is_tie = builder.fcmp_ordered("==", logits, logit_offsets)
        power, scale, clamped = self.exp(diffs)
        is_nonzero = builder.fcmp_unordered("!=", targets, _FLOATS(0.0))  # so that 0 log 0 = 0
        # Selecting a term or 0 compiles to a bitwise AND, which is cheaper than selecting between two sums.
        zeros = _FLOATS(0.0)
        weights = builder.select(is_tie, zeros, builder.fmul(power, scale))
        new = {
            "other_sum": builder.fadd(old["other_sum"], weights),
            "tie_count": builder.fadd(old["tie_count"], builder.select(is_tie, _FLOATS(1.0), zeros)),
            "max_logit": self.maximum(logits, old["max_logit"]),
            "weighted_sum": self.multiply_add(weights, clamped, old["weighted_sum"]),
            "cross_sum": self.multiply_add(targets, builder.select(is_nonzero, diffs, zeros), old["cross_sum"]),
            "mass": builder.fadd(old["mass"], targets),
            "min_probability": self.minimum(targets, old["min_probability"]),
        }
        for name, slot in sums.items():
            builder.store(builder.select(in_bounds, new[name], old[name]), slot)


# Each function below receives its arguments' Numba types, and its `generate` receives their LLVM values.


def _to_pointer(_: object, address: NumbaType) -> Intrinsic:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[Value]) -> Value:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate


def _read(_: object, logits: NumbaType, element_type: NumbaType, index: NumbaType) -> Intrinsic:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[Value]) -> Value:
        address, _, column = arguments
        vectors = _VectorBuilder(context, builder)
        values = vectors.load(
            address, element_type, column, in_bounds=vectors.compare_lanes("==", _I64(0)), prefetch_distance=0
        )
        return builder.extract_element(values, _I32(0))

    return types.float32(types.int64, element_type, types.int64), generate


def _reduce_range(
    _: object,
    logits: NumbaType,
    element_type: NumbaType,
    soft_target: NumbaType,
    soft_element_type: NumbaType,
    vocab_size: NumbaType,
    offset_type: NumbaType,
) -> Intrinsic:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[Value]) -> Value:
        address, _, soft_address, _, length, logit_offset = arguments
        vectors = _VectorBuilder(context, builder)
        sums = vectors.allocate_sums()
        logit_offsets = vectors.splat(logit_offset)

        def add(column: Value, in_bounds: Value) -> None:
            probabilities = _FLOATS(0.0)
            if soft_element_type != types.none:
                probabilities = vectors.load(soft_address, soft_element_type, column, in_bounds)
            vectors.add_terms(
                sums, vectors.load(address, element_type, column, in_bounds), logit_offsets, probabilities, in_bounds
            )

        vectors.for_each_vector(length, add)
        reduced = [vectors.reduce_lanes(reduction, builder.load(sums[name])) for name, (_, reduction) in SUMS.items()]
        return context.make_tuple(builder, signature.return_type, reduced)

    return_type = types.UniTuple(types.float32, len(SUMS))
    return return_type(types.int64, element_type, types.int64, soft_element_type, types.int64, types.float32), generate


def _sum_other_terms(
    _: object, logits: NumbaType, element_type: NumbaType, length: NumbaType, offset: NumbaType, target: NumbaType
) -> Intrinsic:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[Value]) -> Value:
        address, _, column_count, logit_offset, target_column = arguments
        vectors = _VectorBuilder(context, builder)
        total = cgutils.alloca_once_value(builder, _FLOATS(0.0))

        def add(column: Value, in_bounds: Value) -> None:
            diffs = builder.fsub(vectors.load(address, element_type, column, in_bounds), vectors.splat(logit_offset))
            power, scale, _ = vectors.exp(diffs)
            old = builder.load(total)
            builder.store(builder.select(in_bounds, vectors.multiply_add(power, scale, old), old), total)
            target_lane = builder.sub(target_column, column)
            with builder.if_then(builder.icmp_unsigned("<", target_lane, _I64(LANES)), likely=False):
                builder.store(builder.select(vectors.compare_lanes("==", target_lane), old, builder.load(total)), total)

        vectors.for_each_vector(column_count, add)
        return vectors.reduce_lanes("fadd", builder.load(total))

    return types.float32(types.int64, element_type, types.int64, types.float32, types.int64), generate


def _reduce_transposed(
    _: object,
    logits: NumbaType,
    element_type: NumbaType,
    rows: NumbaType,
    class_count_type: NumbaType,
    stride: NumbaType,
    scratch: NumbaType,
) -> Intrinsic:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[Value]) -> Value:
        address, _, row_count, class_count, class_stride, scratch_value = arguments
        vectors = _VectorBuilder(context, builder)
        array = context.make_array(scratch)(context, builder, scratch_value)
        scratch_address = builder.ptrtoint(array.data, _I64)
        scratch_stride = builder.extract_value(array.shape, 1)

        def add(row: Value, in_bounds: Value) -> None:
            sums = vectors.allocate_sums()
            logit_offsets = vectors.load(scratch_address, types.float32, row, in_bounds, prefetch_distance=0)
            with cgutils.for_range(builder, class_count) as loop:
                index = builder.add(row, builder.mul(loop.index, class_stride))
                values = vectors.load(address, element_type, index, in_bounds, prefetch_distance=PREFETCH_BYTES // 16)
                vectors.add_terms(sums, values, logit_offsets, _FLOATS(0.0), _MASK(1))
            for line, name in enumerate(("other_sum", "tie_count"), start=1):
                index = builder.add(row, builder.mul(scratch_stride, _I64(line)))
                vectors.store(builder.load(sums[name]), scratch_address, types.float32, index, in_bounds)

        vectors.for_each_vector(row_count, add)
        return context.get_dummy_value()

    return types.none(types.int64, element_type, types.int64, types.int64, types.int64, scratch), generate


def _write_gradient(
    _: object,
    out: NumbaType,
    logits: NumbaType,
    element_type: NumbaType,
    soft_target: NumbaType,
    soft_element_type: NumbaType,
    length: NumbaType,
    coefficients: NumbaType,
) -> Intrinsic:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[Value]) -> Value:
        out_address, address, _, soft_address, _, vocab_size, row_coefficients = arguments
        vectors = _VectorBuilder(context, builder)
        logit_offset, log_sum, a, b, c = map(vectors.splat, cgutils.unpack_tuple(builder, row_coefficients))

        def write(column: Value, in_bounds: Value) -> None:
            diffs = builder.fsub(vectors.load(address, element_type, column, in_bounds), logit_offset)
            power, scale, log_probs = vectors.exp(builder.fsub(diffs, log_sum))
            values = builder.fmul(builder.fmul(power, scale), vectors.multiply_add(b, log_probs, a))
            if soft_element_type != types.none:
                values = vectors.multiply_add(
                    c, vectors.load(soft_address, soft_element_type, column, in_bounds), values
                )
            vectors.store(values, out_address, element_type, column, in_bounds)

        vectors.for_each_vector(vocab_size, write)
        return context.get_dummy_value()

    return types.none(
        types.int64, types.int64, element_type, types.int64, soft_element_type, types.int64, coefficients
    ), generate


to_pointer = intrinsic(_to_pointer)
"""to_pointer(address): the argument for `numba.carray`."""

read = intrinsic(_read)
"""read(logits, dtype_tag, index): one logit as float32."""

reduce_range = intrinsic(_reduce_range)
"""reduce_range(logits, dtype_tag, targets, their tag or None, length, logit_offset): the SUMS of part of one row."""

sum_other_terms = intrinsic(_sum_other_terms)
"""sum_other_terms(logits, dtype_tag, length, logit_offset, target): the sum of exp(diff) outside column `target`."""

reduce_transposed = intrinsic(_reduce_transposed)
"""reduce_transposed(logits, dtype_tag, rows, classes, stride, scratch): a few classes of rows that are interleaved.

`scratch[0]` holds the rows' logit offsets. `scratch[1]` and `scratch[2]` receive their `other_sum` and tie count.
"""

write_gradient = intrinsic(_write_gradient)
"""write_gradient(out, logits, dtype_tag, targets, their tag or None, length, (logit_offset, log_sum, a, b, c)).

It writes p * (a + b * log p) + c * target, where p is the row's softmax.
"""
