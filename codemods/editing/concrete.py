"""Take an expression's text apart with libcst, which keeps the parentheses and comments that `ast` drops."""

import libcst as cst

from codemods.editing.items import Item, Items

_code = cst.Module(body=()).code_for_node
_BINDS_TIGHTLY = (cst.Name, cst.Attribute, cst.Call, cst.Subscript, cst.BaseNumber, cst.BaseString)


def _parse(text: str) -> cst.BaseExpression:
    """The text may span lines inside brackets that lie outside it."""
    expression = cst.parse_expression(f"({text})")
    return expression.with_changes(lpar=expression.lpar[1:], rpar=expression.rpar[:-1])


def _comma(comma: cst.Comma | cst.MaybeSentinel) -> str:
    return _code(comma) if isinstance(comma, cst.Comma) else ""


def items_of(text: str) -> Items:
    """The arguments of a call, or the entries of a dict display."""
    node, items = _parse(text), []
    if isinstance(node, cst.Dict):
        for element in node.elements:
            key = "**"
            if isinstance(element, cst.DictElement):
                key = str(element.key.evaluated_value) if isinstance(element.key, cst.SimpleString) else ""
            alone = cst.Dict([element.with_changes(comma=cst.MaybeSentinel.DEFAULT)])
            items.append(Item(key, _code(alone)[1:-1], _code(element.value), _comma(element.comma)))
        opening, closing = _code(node.lbrace.whitespace_after), _code(node.rbrace.whitespace_before)
        if items:
            items[-1].after += closing
        return Items("{", opening if items else opening + closing, items, "}")
    call = cst.ensure_type(node, cst.Call)
    for argument in call.args:
        alone_argument = argument.with_changes(
            comma=cst.MaybeSentinel.DEFAULT, whitespace_after_arg=cst.SimpleWhitespace("")
        )
        key = argument.keyword.value if argument.keyword else argument.star
        after = _comma(argument.comma) + _code(argument.whitespace_after_arg)
        items.append(Item(key, _code(alone_argument), _code(argument.value), after))
    return Items(
        f"{_code(call.func)}{_code(call.whitespace_after_func)}(", _code(call.whitespace_before_args), items, ")"
    )


def receiver_of(text: str) -> str:
    """`model` in `model.member` or `model.method(...)`."""
    node = _parse(text)
    member = node.func if isinstance(node, cst.Call) else node
    return _code(cst.ensure_type(member, cst.Attribute).value)


def operand(text: str) -> str:
    """The expression, in parentheses if it could not stand in a conditional expression without them."""
    node = _parse(text)
    is_loose = isinstance(node, cst.IfExp | cst.Lambda | cst.NamedExpr) and not node.lpar
    return f"({text})" if is_loose else text


def negated(text: str) -> str:
    node = _parse(text)
    if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Not):
        return f"bool({_code(node.expression)})"
    return f"not {text}" if isinstance(node, _BINDS_TIGHTLY) or node.lpar else f"not ({text})"
