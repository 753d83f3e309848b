"""Prints the API of the Python package, a fact a line, from its source."""

import ast
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1] / "crates/pagewell-ffi/python/pagewell"
PUBLIC = {"pagewell": "__init__.py", "pagewell.cupy": "cupy.py", "pagewell.torch": "torch.py"}


def statements(file: str) -> list[ast.stmt]:
    return ast.parse((PACKAGE / file).read_text()).body


def exported(file: str) -> list[str]:
    for node in statements(file):
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return list(ast.literal_eval(node.value))
    raise SystemExit(f"{file} has no __all__")


def definition(file: str, name: str) -> ast.stmt | None:
    """Finds a function or class, following imports within the package."""
    for node in statements(file):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            return node
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return definition(f"{node.module}.py", name)
    return None


def facts(node: ast.stmt | None) -> Iterator[str]:
    yield "exists"
    if isinstance(node, ast.FunctionDef):
        arguments = node.args
        yield f"requires {len(arguments.args) - len(arguments.defaults)} arguments"
        yield from (f"argument {at}: {each.arg}" for at, each in enumerate(arguments.args))
        yield from (f"keyword {each.arg}" for each in arguments.kwonlyargs)
    elif isinstance(node, ast.ClassDef):
        yield from (f"is a {ast.unparse(base)}" for base in node.bases)
        fields = (each for each in node.body if isinstance(each, ast.AnnAssign))
        yield from (f"field {ast.unparse(each.target)}" for each in fields)


if __name__ == "__main__":
    for module, file in PUBLIC.items():
        for name in exported(file):
            for fact in facts(definition(file, name)):
                print(f"{module}.{name} {fact}")
