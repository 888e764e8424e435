"""Checks, from their headers, that a module's tensors are those of an encoding and fit each other."""

from collections.abc import Mapping
from dataclasses import dataclass

from seamline.checkpoint.contents import MISMATCH
from seamline.checkpoint.header import INTEGER_BYTES
from seamline.checkpoint.schemes.encoding import Encoding, Part, Shape
from seamline.checkpoint.weights import Plain
from seamline.values import one_of

MAX_GROUPS = (1 << 15) - 1  # with act-order. The kernels hold an input's group in 16 bits


@dataclass(frozen=True)
class Module:
    """The stored tensors of one quantised weight."""

    weight_name: str  # as the unquantised checkpoint has it
    codes: Plain
    others: Mapping[str, Plain]  # by suffix

    @property
    def tensors(self) -> list[Plain]:
        return [self.codes, *self.others.values()]

    def tensor(self, part: Part) -> Plain:
        return self.others[part.find(self.others) or part.suffixes[0]]

    def entry(self, index: int) -> "Module":
        """One matrix of a stack. All share a tensor that has no axis for them."""

        def entry_of(tensor: Plain) -> Plain:
            is_stacked = tensor.shape[:1] == self.codes.shape[:1]
            return Plain(tensor.stored_name, tensor.stored.entry(index)) if is_stacked else tensor

        others = {suffix: entry_of(tensor) for suffix, tensor in self.others.items()}
        return Module(self.weight_name, entry_of(self.codes), others)


def tensor_name(weight_name: str, suffix: str) -> str:
    return (weight_name.removesuffix(".weight") if suffix.startswith(".") else weight_name) + suffix


def misfit(module: Module, encoding: Encoding) -> str | None:
    """Why the module is not stored in this encoding. None if it is."""
    codes = module.codes
    if len(codes.shape) != 2:
        return f"{_place(codes)} holds quantised weights, but has shape {list(codes.shape)}. {MISMATCH}"
    return (
        _wrong_dtype(codes, encoding.codes.dtypes)
        or wrong_names(module, encoding)
        or _wrong_planes(module, encoding)
        or _wrong_group_index(module, encoding)
    )


def wrong_names(module: Module, encoding: Encoding) -> str | None:
    wanted = [part.suffixes for part in encoding.planes]
    if encoding.group_index:
        wanted.append((encoding.group_index,))
    unused = dict(module.others)
    for suffixes in wanted:
        found = next((suffix for suffix in suffixes if suffix in unused), None)
        if found is None:
            name = tensor_name(module.weight_name, suffixes[0]).rpartition(".")[2]
            return (
                f"{_place(module.codes)} holds quantised weights, but has no {name} beside it. "
                "Download the checkpoint again, or use the unquantised model."
            )
        del unused[found]
    for tensor in unused.values():
        return f"{_place(tensor)} has no place beside {encoding.values} weights of the config's kind. {MISMATCH}"
    return None


def _wrong_planes(module: Module, encoding: Encoding) -> str | None:
    matrix = encoding.matrix_shape(module.codes.shape)
    for part in encoding.planes:
        tensor = module.tensor(part)
        if fault := _wrong_dtype(tensor, part.dtypes):
            return fault
        if not part.can_have(tensor.shape, matrix):
            return _wrong_shape(tensor, str(part.tile), part.stored_shape(matrix), module, encoding)
    return None


def _wrong_group_index(module: Module, encoding: Encoding) -> str | None:
    if not encoding.group_index:
        return None
    tensor = module.others[encoding.group_index]
    matrix = encoding.matrix_shape(module.codes.shape)
    if tensor.shape != matrix[1:]:
        return _wrong_shape(tensor, "each input", matrix[1:], module, encoding)
    groups = encoding.scales[0].tile.grid_shape(matrix)[1]
    if encoding.reorders and groups > MAX_GROUPS:
        return f"{_place(tensor)} has {groups:,} groups, and the limit is {MAX_GROUPS:,}. Use larger groups."
    return _wrong_dtype(tensor, tuple(INTEGER_BYTES))


def _wrong_dtype(tensor: Plain, dtypes: tuple[str, ...]) -> str | None:
    if tensor.stored.dtype in dtypes:
        return None
    return f"{_place(tensor)} is stored as {tensor.stored.dtype}, and must be {one_of(dtypes)}. {MISMATCH}"


def _wrong_shape(tensor: Plain, each: str, expected: Shape, module: Module, encoding: Encoding) -> str:
    matrix = encoding.matrix_shape(module.codes.shape)
    return (
        f"{_place(tensor)} has shape {list(tensor.shape)}, but a number for {each} takes {list(expected)}, "
        f"since {module.codes.stored_name} holds {list(matrix)} {encoding.values} weights. {MISMATCH}"
    )


def _place(tensor: Plain) -> str:
    return f"{tensor.stored_name} in {tensor.path}"
