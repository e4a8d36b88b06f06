"""Print ctrl_ft/api.pyi, from which editors and type checkers take the signatures that `help()` shows."""

import ast
import inspect
import subprocess
import sys
from types import ModuleType

from ctrl_ft import api, api_model

IMPORTS = """
from typing import Literal, overload
import keras
from ctrl_ft.settings.keywords import Inputs
"""
ATTRIBUTE = """
@overload
def attribute(self, text: str, prior: Blend = None) -> list[Attribution]: ...
@overload
def attribute(self, text: Iterable[str], prior: Blend = None) -> list[list[Attribution]]: ...
"""


def declared(node: ast.stmt, owner: object) -> list[ast.stmt]:
    """What stands for one statement of the source."""
    if isinstance(node, ast.ImportFrom) and node.module == api_model.__name__:
        return declarations(api_model)
    if isinstance(node, ast.Import | ast.ImportFrom | ast.AnnAssign | ast.Expr):
        return [node]
    if isinstance(node, ast.Assign) and ast.unparse(node).startswith(("__all__", "Messages")):
        return [node]
    if isinstance(node, ast.ClassDef):
        node.body = [each for child in node.body for each in declared(child, getattr(owner, node.name))]
        return [node]
    if not isinstance(node, ast.FunctionDef) or node.name.startswith("_"):
        return []
    if node.name == "attribute" and owner is api.Model:
        return ast.parse(ATTRIBUTE).body
    if node.args.kwarg:
        own = {argument.arg for argument in (*node.args.args, *node.args.kwonlyargs)}
        parameters = inspect.signature(getattr(owner, node.name)).parameters.values()
        added = ast.parse(f"def f(*, {', '.join(str(p) for p in parameters if p.name not in own)}): ...").body[0].args
        node.args.kwonlyargs += added.kwonlyargs
        node.args.kw_defaults += added.kw_defaults
        node.args.kwarg, node.decorator_list = None, []
    node.body = ast.parse("...").body  # Editors take docstrings from the source.
    return [node]


def declarations(module: ModuleType) -> list[ast.stmt]:
    return [each for node in ast.parse(inspect.getsource(module)).body[1:] for each in declared(node, module)]


def main() -> None:
    body = sorted(declarations(api), key=lambda node: not isinstance(node, ast.Import | ast.ImportFrom))
    text = (
        f"# Written by tools/write_api_stub.py.\n# mypy: disable-error-code=overload-overlap\n{IMPORTS}\n"
        + "\n".join(map(ast.unparse, body))
    )
    for command in (["check", "--fix", "--select=I,F401,UP037", "--quiet"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--stdin-filename=ctrl_ft/api.pyi", "-"]
        text = subprocess.check_output(ruff, input=text, text=True)
    print(text, end="")


if __name__ == "__main__":
    main()
