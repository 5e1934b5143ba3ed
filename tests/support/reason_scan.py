"""Finds the reasons that Python source spells out as string literals.

The scan looks at the form and the position of a literal, and not at the names of variables, functions or files, so
that it survives a rename. A literal counts if:

- it is several capitalised words run together, like `DanglingLink`, wherever it stands; or
- it is one capitalised word, like `Flapping`, and is a module's or a class's constant, or is given as a `reason`.

This also finds words that are not reasons, such as Kubernetes' kinds. The caller lists those.
"""

import ast
import re

_CAPITALISED = re.compile(r"[A-Z]+[a-z]+(?:[A-Z0-9]+[a-z]*)*")
_SEVERAL_WORDS = re.compile(r"[a-z0-9][A-Z]|[A-Z]{2}[a-z]{2}")


def _literals(expression):
    """The capitalised string literals anywhere in an expression."""
    for node in ast.walk(expression):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and _CAPITALISED.fullmatch(node.value):
            yield node.value


def _remove_annotations(tree):
    """A forward reference in a type annotation looks just like a reason, and so does a TypeVar's name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "TypeVar":
            node.args = []
        for field in ("annotation", "returns"):
            if getattr(node, field, None):
                setattr(node, field, ast.Constant(None))


def _parameters(definition):
    """The names of a function's parameters, or of a dataclass's fields, in the order in which a call passes them."""
    if isinstance(definition, ast.ClassDef):
        return [ast.unparse(field.target) for field in definition.body if isinstance(field, ast.AnnAssign)]
    return [parameter.arg for parameter in definition.args.args if parameter.arg not in ("self", "cls")]


def _reason_positions(trees):
    """Pairs the name of each function or class that takes a `reason` with the position of that argument."""
    positions = set()
    for tree in trees:
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                parameters = _parameters(node)
                if "reason" in parameters:
                    positions.add((node.name, parameters.index("reason")))
    return positions


def _possible_reasons(node, reason_positions):
    """The expressions directly inside a node that are constants, or are given as a reason."""
    match node:
        case ast.Module(body=body) | ast.ClassDef(body=body):
            for statement in body:
                if isinstance(statement, ast.Assign | ast.AnnAssign) and isinstance(statement.value, ast.Constant):
                    yield statement.value
        case ast.keyword(arg="reason") | ast.Assign(targets=[ast.Name(id="reason") | ast.Attribute(attr="reason")]):
            yield node.value
        case ast.Dict():
            for key, value in zip(node.keys, node.values, strict=True):
                if isinstance(key, ast.Constant) and key.value == "reason":
                    yield value
        case ast.Call(func=ast.Name(id=callee) | ast.Attribute(attr=callee)):
            for position, argument in enumerate(node.args):
                if (callee, position) in reason_positions:
                    yield argument


def find_reasons(sources):
    """Takes the text of each Python file by its name, and returns each reason with the name of a file that has it."""
    trees = {name: ast.parse(text) for name, text in sources.items()}
    reason_positions = _reason_positions(trees.values())
    reasons = {}
    for name, tree in trees.items():
        _remove_annotations(tree)
        for word in _literals(tree):
            if _SEVERAL_WORDS.search(word):
                reasons[word] = name
        for node in ast.walk(tree):
            for expression in _possible_reasons(node, reason_positions):
                for word in _literals(expression):
                    reasons[word] = name
    return reasons
