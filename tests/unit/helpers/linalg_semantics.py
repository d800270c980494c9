"""What the output of `convert-hlo-to-linalg` means, by MLIR's documents, one scalar at a time.

xDSL's interpreter lacks most of these ops, and a compiler hides what is undefined. Here poison is
None, and it is an error to return it, to divide by zero, or to reach outside a tensor.
"""

import itertools
import math
import operator

import numpy as np
import scipy.special
from xdsl.dialects import arith
from xdsl.dialects.builtin import DYNAMIC_INDEX, AnyFloat, IndexType, IntegerType, TensorType
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation

import hlo_dialect as hlo
from hlo_dialect.computations import entry, find_function
from hlo_dialect.interpreters.arguments import leaves, packed
from hlo_dialect.interpreters.reference.numerics import convert
from hlo_dialect.values.element_types import element_type_of_mlir
from hlo_dialect.values.shapes import Shape, shape_of


def width(of):
    return 64 if isinstance(of, IndexType) else of.bitwidth


def signed(number, of):
    return (number + (1 << width(of) - 1)) % (1 << width(of)) - (1 << width(of) - 1)


def unsigned(number, of):
    return number % (1 << width(of))


def rounded(number, of):
    return convert(np.asarray(number), element_type_of_mlir(of))[()]


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def extremum(function, a, b):
    return function(a, b) if a != b else a if np.signbit(a) == (function is np.minimum) else b


ON_SIGNED = {
    **{"addi": operator.add, "subi": operator.sub, "muli": operator.mul, "maxsi": max},
    **{"andi": operator.and_, "ori": operator.or_, "xori": operator.xor, "minsi": min},
    **{"divsi": quotient, "remsi": lambda a, b: a - b * quotient(a, b), "shrsi": operator.rshift},
    **dict.fromkeys(("extsi", "trunci", "index_cast"), int),
}
ON_UNSIGNED = {
    **{"divui": operator.floordiv, "remui": operator.mod, "maxui": max, "minui": min},
    **{"shli": operator.lshift, "shrui": operator.rshift, "extui": int, "ctpop": int.bit_count},
}
ON_FLOATS = {
    **{"addf": np.add, "subf": np.subtract, "mulf": np.multiply, "divf": np.divide},
    **{"negf": np.negative, "absf": np.abs, "powf": np.float_power, "roundeven": np.rint},
    **{"extf": np.float64, "truncf": np.float64, "erf": scipy.special.erf},
    "maximumf": lambda a, b: extremum(np.maximum, a, b),
    "minimumf": lambda a, b: extremum(np.minimum, a, b),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": lambda a, b, c: np.float64(np.longdouble(a) * b + c),
}


def scalar_op(op, name, args):
    source, result = op.operands[-1].type, op.results[0].type
    if name == "select":
        return None if args[0] is None else args[1 if args[0] else 2]
    if name in ("divsi", "remsi", "divui", "remui"):
        overflows = "s" in name and (args[0], args[1]) == (-(1 << width(source) - 1), -1)
        assert args[1] and not overflows, f"{name} of {args} is undefined"
    if any(each is None for each in args):
        return None
    if name.startswith("sh") and unsigned(args[1], source) >= width(source):
        return None
    if name in ON_SIGNED:
        return signed(ON_SIGNED[name](*args), result)
    if name in ON_UNSIGNED:
        return signed(ON_UNSIGNED[name](*(unsigned(x, source) for x in args)), result)
    match name:
        case "ctlz":
            return signed(width(source) - unsigned(args[0], source).bit_length(), result)
        case "cmpi":
            predicate = arith.CMPI_COMPARISON_OPERATIONS[op.predicate.value.data]
            args = [unsigned(x, source) for x in args] if predicate[0] == "u" else args
            return -getattr(operator, predicate[-2:])(*args)
        case "cmpf":
            predicate = arith.CMPF_COMPARISON_OPERATIONS[op.predicate.value.data]
            if any(map(math.isnan, args)):
                return -(predicate[0] == "u")
            return -(predicate != "uno" and getattr(operator, predicate[1:])(*map(float, args)))
        case "fptosi" | "fptoui":
            whole = int(float(args[0])) if math.isfinite(args[0]) else math.inf
            fits = whole == (signed if name == "fptosi" else unsigned)(whole, result)
            return signed(whole, result) if fits else None
        case "sitofp":
            return rounded(np.int64(args[0]), result)
        case "uitofp":
            return rounded(np.uint64(unsigned(args[0], source)), result)
        case "bitcast" if isinstance(source, AnyFloat):
            bits = int.from_bytes(np.asarray(args[0]).tobytes(), "little")
            return from_bits(bits, result)
        case "bitcast":
            return from_bits(unsigned(args[0], source), result)
        case "create" | "re" | "im":
            return (
                complex(*args)
                if name == "create"
                else getattr(args[0], {"re": "real"}.get(name, "imag"))
            )
    return rounded((ON_FLOATS.get(name) or getattr(np, name))(*map(np.float64, args)), result)


def from_bits(bits, of):
    if isinstance(of, IntegerType):
        return signed(bits, of)
    dtype = element_type_of_mlir(of).dtype
    return np.frombuffer(bits.to_bytes(dtype.itemsize, "little"), dtype)[0]


def tensor(elements, dims):
    array = np.empty(math.prod(dims), object)
    for position, element in enumerate(elements):
        array[position] = element
    return array.reshape(dims)


def constant(attribute, of):
    element = of.element_type if isinstance(of, TensorType) else of
    numbers = attribute.get_values() if element is not of else [attribute.value.data]
    elements = [(rounded if isinstance(element, AnyFloat) else signed)(x, element) for x in numbers]
    return elements[0] if element is of else tensor(elements, of.get_shape())


class Run:
    def __init__(self, module):
        self.module, self.values, self.points = module, {}, []

    def block(self, block, *arguments):
        self.values.update(zip(block.args, arguments, strict=True))
        for op in block.ops:
            args = [self.values[each] for each in op.operands]
            if op is block.last_op:
                return args
            self.values.update(zip(op.results, self.results(op, args), strict=True))

    def results(self, op, args):
        if isinstance(op, LinalgStructuredOperation):
            return self.structured(op, args)
        dialect, name = op.name.split(".")
        if dialect == "tensor":
            return [self.tensor_op(op, name, args)]
        match name:
            case "constant":
                return [constant(op.value, op.result.type)]
            case "index":
                return [self.points[-1][op.dim.value.data]]
            case "broadcast":
                return [np.broadcast_to(args[0], args[1].shape)]
            case "call":
                return self.block(
                    find_function(self.module, op.callee.string_value()).body.block, *args
                )
            case "if":
                return self.block(op.regions[{-1: 0, 0: 1}[args[0]]].block)
            case "for":
                state = args[3:]
                for trip in range(*args[:3]):
                    state = self.block(op.body.block, trip, *state)
                return state
            case "while":
                while True:
                    goes_on, *args = self.block(op.before_region.block, *args)
                    if not int(goes_on):
                        return args
                    args = self.block(op.after_region.block, *args)
        return [scalar_op(op, name, args)]

    def structured(self, op, args):
        count = len(op.inputs)
        arrays = [*args[:count], *(each.copy() for each in args[count:])]
        maps = [each.data for each in op.get_indexing_maps()]
        for point in itertools.product(*map(range, op.get_static_loop_ranges())):
            self.points.append(point)
            places = [each.eval(point, ()) for each in maps]
            pairs = zip(arrays, places, strict=True)
            elements = (x[place] if isinstance(x, np.ndarray) else x for x, place in pairs)
            for n, element in enumerate(self.block(op.body.block, *elements), count):
                arrays[n][places[n]] = element
            self.points.pop()
        return arrays[count:]

    def tensor_op(self, op, name, args):
        match name:
            case "extract":
                assert all(0 <= i < n for i, n in zip(args[1:], args[0].shape, strict=True))
                return args[0][tuple(args[1:])]
            case "dim":
                return args[0].shape[args[1]]
            case "extract_slice":
                return args[0][self.window(op, args[0].shape)]
            case "insert_slice":
                updated = args[1].copy()
                updated[self.window(op, updated.shape)] = args[0]
                return updated
            case "concat":
                return np.concatenate(args, op.dim.value.data)
        dims = op.results[0].type.get_shape()
        if name == "pad":
            padded = tensor(self.block(op.region.block, *[0] * len(dims)) * math.prod(dims), dims)
            ranges = zip(op.static_low.get_values(), args[0].shape, strict=True)
            padded[tuple(slice(low, low + size) for low, size in ranges)] = args[0]
            return padded
        if name in ("collapse_shape", "expand_shape"):
            return args[0].reshape(dims)
        return tensor({"empty": (), "from_elements": args}[name], dims)

    def window(self, op, dims):
        def listed(name):
            dynamic = (self.values[each] for each in getattr(op, name))
            static = getattr(op, f"static_{name}").get_values()
            return [next(dynamic) if each == DYNAMIC_INDEX else each for each in static]

        ranges = [*zip(*map(listed, ("offsets", "sizes", "strides")), dims, strict=True)]
        assert all(start >= 0 and start + (n - 1) * step < end for start, n, step, end in ranges)
        return (*(slice(start, start + n * step, step) for start, n, step, _ in ranges), ...)


def to_tensor(array, of):
    array, element = np.asarray(array), of.element_type
    if isinstance(element, IntegerType):
        return tensor((signed(int(x), element) for x in array.flat), array.shape)
    return tensor(array.flat, array.shape)


def from_tensor(array, element):
    assert not any(x is None for x in array.flat), "a result is poison"
    if element.is_inexact:
        return np.array([*array.flat], element.dtype).reshape(array.shape)
    numbers = np.array([x % (1 << element.bits) for x in array.flat], np.uint64)
    return numbers.astype(element.dtype).reshape(array.shape)


def lowered(module, pipeline="convert-hlo-to-linalg{strict}"):
    """A lowered copy, which has been through its text and verifies."""
    copy = hlo.parse(hlo.to_mlir(module))
    hlo.run_passes(copy, pipeline)
    text = hlo.to_mlir(copy)
    assert "hlo." not in text
    assert "unrealized" not in text
    return hlo.parse(text)


def run_lowered(module, *arguments):
    """As `hlo.evaluate`."""
    results = [shape_of(each) for each in entry(module).last_op.operands]
    result, copy = results[0] if len(results) == 1 else Shape.tuple_of(results), lowered(module)
    block = entry(copy)
    tensors = itertools.starmap(to_tensor, zip(leaves(arguments), block.arg_types, strict=True))
    with np.errstate(all="ignore"):
        pairs = zip(Run(copy).block(block, *tensors), result.leaves(), strict=True)
        return packed(result, (from_tensor(x, shape.element) for x, shape in pairs))
