import ast

from ctrl_ft.__main__ import COMMANDS
from tests.support import ROOT

ROWS = [
    ["__main__"],
    COMMANDS,
    ["api", "cli"],
    ["api_model"],
    ["evaluation", "serving", "exports"],
    ["rewriting", "synthesis"],
    ["labelling"],
    ["training", "tables"],
    ["inference"],
    ["recovery", "planning"],
    ["weights"],
    ["families"],
    ["model", "data"],
    ["runtime"],
]


def row_of(name):
    return next((index for index, row in enumerate(ROWS) if name in row), len(ROWS))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_each_row_imports_only_from_the_rows_under_it():
    paths = list((ROOT / "ctrl_ft").rglob("*.py"))
    assert paths
    for path in paths:
        own = path.relative_to(ROOT / "ctrl_ft").parts[0].removesuffix(".py")
        for package, *rest in imports(path):
            if row_of(own) == len(ROWS):
                assert package not in ("tensorflow", "keras"), path
            if package == "ctrl_ft" and rest[0] != own:
                assert row_of(rest[0]) > row_of(own) or row_of(rest[0]) == len(ROWS), f"{path} imports {rest[0]}"
