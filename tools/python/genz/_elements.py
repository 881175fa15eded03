"""How the elements of NumPy's arrays and PyTorch's tensors cross the fabric."""

from typing import NamedTuple

from ._errors import InputError

_INTEGERS = {f"{sign}int{bits}": f"{sign or 'i'}{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_FLOATS = {"float16": "f16", "float32": "f32", "float64": "f64", "bfloat16": "bf16"}
# NumPy's float128 is left out, since on x86 it is not binary128.
_TYPES = _INTEGERS | _FLOATS | {"float8_e4m3fn": "f8e4m3", "float8_e5m2": "f8e5m2"}
_COMPLEX = {"complex64": "f32", "complex128": "f64"}
_LOGICAL = {"sum": "lor", "max": "lor", "or": "lor", "product": "land", "min": "land", "and": "land", "xor": "lxor"}


class Carried(NamedTuple):
    """The fabric's type and operator, and how many of its elements stand for one."""

    type: str
    op: str
    width: int


def carried(dtype: str, itemsize: int, op: str | None) -> Carried:
    """`dtype` is the name that both libraries use, and `op` is `None` where data is only moved."""
    if dtype in _TYPES:
        return Carried(_TYPES[dtype], op or "sum", 1)
    if op is None:
        return Carried("u8", "sum", itemsize)
    if dtype == "bool" and (op in _LOGICAL or op in _LOGICAL.values()):
        return Carried("u8", _LOGICAL.get(op, op), 1)
    if dtype in _COMPLEX and op in ("sum", "avg", "repro-sum"):
        return Carried(_COMPLEX[dtype], op, 2)
    raise InputError(f"the fabric has no {op} of {dtype}")
