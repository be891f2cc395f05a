"""A recording's steps and guards, from Python into C.

Integers have 64 bits there. The functions of arithmetic.c round as Python does, and turn a plan down if a value
outgrows that.
"""

import ast
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from opforge.errors import UnsupportedError
from opforge.export import c_text
from opforge.generator.parameters import multiplier_of

_INTEGER_FUNCTIONS = {
    ast.Mult: "times",
    ast.FloorDiv: "floor_divided",
    ast.Mod: "floor_remainder",
    ast.LShift: "shifted_left",
    ast.RShift: "shifted_right",
}
_INTEGER_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.BitAnd: "&", ast.BitOr: "|"}
_REAL_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_COMPARISONS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}


class Value(NamedTuple):
    kind: type
    """int, float or complex."""
    text: str
    imaginary: str = "0"


class Translator:
    def __init__(self, variables: Mapping[str, Value], scope: Mapping[str, Any]) -> None:
        self.known = dict(variables)
        self.scope = scope

    def statements(self, lines: Sequence[str]) -> Iterator[str]:
        for statement in ast.parse("\n".join(lines)).body:
            match statement:
                case ast.If(test=ast.UnaryOp(op=ast.Not(), operand=guard)):
                    yield f"if (!{self._value(guard).text}) return 0;"
                case ast.Assign(targets=[ast.Name(id=name)], value=step) if self._value(step).kind is not complex:
                    kind, text, _ = self._value(step)
                    self.known[name] = Value(kind, name)
                    yield f"const {'int64_t' if kind is int else 'double'} {name} = {text};"
                case ast.Expr():
                    pass
                case _:
                    raise _no_form(statement)

    def expression(self, text: str) -> Value:
        return self._value(ast.parse(text, mode="eval").body)

    def _value(self, node: ast.expr) -> Value:
        match node:
            case ast.Name(id=name) if name in self.known:
                return self.known[name]
            case ast.Name(id=name) if isinstance(self.scope.get(name), int | float | complex):
                return _constant(self.scope[name])
            case ast.Constant(value=int() | float() as constant):
                return _constant(constant)
            case ast.UnaryOp(op=ast.USub(), operand=operand) if self._value(operand).kind is not complex:
                return Value(self._value(operand).kind, f"(-{self._value(operand).text})")
            case ast.BinOp():
                return self._arithmetic(node)
            case ast.Compare(
                left=ast.Call(func=ast.Name(id="repr"), args=[pinned]), comparators=[ast.Constant(value=text)]
            ):
                return self._same(self._value(pinned), complex(str(text)))
            case ast.Compare():
                return self._comparison(node)
            case ast.Call(func=ast.Attribute(value=size, attr="bit_length")):
                return Value(int, f"bit_length({self._value(size).text})")
            case ast.Call(func=ast.Name(id=name), args=arguments) if self.scope.get(name) is multiplier_of:
                return Value(int, f"multiplier_of(call, {', '.join(self._value(each).text for each in arguments)})")
        raise _no_form(node)

    def _arithmetic(self, node: ast.BinOp) -> Value:
        left, right, operator = self._value(node.left), self._value(node.right), type(node.op)
        if left.kind is right.kind is int and operator in _INTEGER_FUNCTIONS:
            return Value(int, f"{_INTEGER_FUNCTIONS[operator]}(call, {left.text}, {right.text})")
        if left.kind is right.kind is int and operator in _INTEGER_OPERATORS:
            return Value(int, f"({left.text} {_INTEGER_OPERATORS[operator]} {right.text})")
        if complex not in (left.kind, right.kind) and operator in _REAL_OPERATORS:
            return Value(float, f"((double){left.text} {_REAL_OPERATORS[operator]} {right.text})")
        raise _no_form(node)

    def _comparison(self, node: ast.Compare) -> Value:
        values = [self._value(each) for each in (node.left, *node.comparators)]
        tests = []
        for left, operator, right in zip(values, node.ops, values[1:], strict=False):
            symbol = _COMPARISONS[type(operator)]
            tests.append(f"{left.text} {symbol} {right.text}")
            if complex in (left.kind, right.kind):  # These can only be equal or not.
                tests[-1] = (
                    f"({tests[-1]} {'&&' if symbol == '==' else '||'} {left.imaginary} {symbol} {right.imaginary})"
                )
        return Value(int, f"({' && '.join(tests)})")

    @staticmethod
    def _same(value: Value, pinned: complex) -> Value:
        parts = [(value.text, pinned.real), (value.imaginary, pinned.imag)][: 1 + (value.kind is complex)]
        return Value(int, f"({' && '.join(f'is_same({text}, {c_text.number(part)})' for text, part in parts)})")


def _constant(value: Any) -> Value:
    if isinstance(value, complex):
        return Value(complex, c_text.number(value.real), c_text.number(value.imag))
    text = c_text.number(value)
    return Value(float if isinstance(value, float) else int, f"({text})" if math.copysign(1, value) < 0 else text)


def _no_form(node: ast.AST) -> UnsupportedError:
    return UnsupportedError(f"a plan computes {ast.unparse(node)}, which has no form in C")
