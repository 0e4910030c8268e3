"""Cuts a class, with all that it needs, out of the script or the notebook that defines it."""

import ast
import builtins
import inspect
import linecache
import math
import symtable
import sys
import textwrap
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any

from ripstop.errors import UsageError

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class _Binding:
    text: str
    node: ast.stmt


def excerpt(kind: type, provided: Collection[str] = ()) -> str:
    """The same text whatever else the file has, and in whatever order its cells were run.

    A variable does not take the place of a name that is `provided` to the plan anyway.
    """
    module = sys.modules.get(kind.__module__)
    cut = _Cut(vars(module) if module else {}, provided)
    for source in _sources_of(module):
        cut.read(source, _line_reached(module))
    if "<locals>" in kind.__qualname__ or "." in kind.__qualname__:
        with suppress(OSError, TypeError, SyntaxError):
            cut.read(textwrap.dedent(inspect.getsource(kind)))
    if not isinstance(getattr(cut.bindings.get(kind.__name__), "node", None), ast.ClassDef):
        raise UsageError(
            f"the source of {kind.__name__} cannot be found, and nodes take a plan as source. Put "
            "it into a file, and give that file."
        )
    cut.take(kind.__name__)
    return cut.text()


def _sources_of(module: Any) -> Iterator[str]:
    if (file := getattr(module, "__file__", None)) and (lines := linecache.getlines(file)):
        yield "".join(lines)
    elif isinstance(cells := getattr(module, "_ih", None), list):  # IPython's history
        yield from cells


def _line_reached(module: Any) -> float:
    """A script may define the same names again further down."""
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if (code.co_name, code.co_filename) == ("<module>", getattr(module, "__file__", None)):
            return frame.f_lineno
        frame = frame.f_back
    return math.inf


class _Cut:
    def __init__(self, values: Mapping[str, Any], provided: Collection[str]) -> None:
        self._provided = provided
        self.bindings: dict[str, _Binding] = {}
        self._values = values
        self._imports: dict[str, list[str]] = {}
        self._taken: set[str] = set()
        self._head: list[str] = []
        self._body: list[str] = []

    def read(self, source: str, until: float = math.inf) -> None:
        """Later definitions replace earlier ones."""
        with suppress(SyntaxError):  # A cell that has failed.
            self._read_block(ast.parse(source).body, source.split("\n"), until)

    def _read_block(self, block: list[ast.stmt], lines: list[str], until: float) -> None:
        for node in (node for node in block if node.lineno <= until):
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._read_import(node)
            elif isinstance(node, (*_DEFINITIONS, ast.Assign, ast.AnnAssign)):
                for name in _names_bound_by(node):
                    self.bindings[name] = _Binding(_text_of(node, lines), node)
                    self._imports.pop(name, None)
            elif isinstance(node, ast.If | ast.With | ast.Try):
                self._read_block(node.body + getattr(node, "orelse", []), lines, until)

    def _read_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            single = copy(node)
            single.names = [alias]
            name, line = alias.asname or alias.name.partition(".")[0], ast.unparse(single)
            if getattr(node, "module", None) == "__future__":
                self._head.append(line)
            # `import a` and `import a.b` add up.
            adds = name == "*" or (isinstance(node, ast.Import) and not alias.asname)
            self._imports[name] = [*(self._imports.get(name, []) if adds else []), line]
            self.bindings.pop(name, None)

    def take(self, name: str) -> None:
        if name in self._taken:
            return
        self._taken.add(name)
        binding = self.bindings.get(name)
        if name in self._imports:
            self._head += self._imports[name]
        elif name in self._provided and not (binding and isinstance(binding.node, _DEFINITIONS)):
            return
        elif name in self._values and (text := _literal(self._values[name])) is not None:
            self._body += [] if name == "__name__" else [f"{name} = {text}"]
        elif binding is not None:
            for needed in sorted(_globals_in(binding.text)):
                self.take(needed)
            self._body.append(binding.text)
        elif name in self._values and not hasattr(builtins, name):
            self._head += self._imports.get("*", [])

    def text(self) -> str:
        head = sorted(set(self._head), key=lambda line: ("__future__" not in line, line))
        return "\n\n\n".join(filter(None, ["\n".join(head), *dict.fromkeys(self._body)])) + "\n"


def _names_bound_by(node: ast.stmt) -> list[str]:
    if isinstance(node, _DEFINITIONS):
        return [node.name]
    names = (child for child in ast.walk(node) if isinstance(child, ast.Name))
    inner = {n for c in ast.walk(node) if isinstance(c, ast.comprehension) for n in ast.walk(c)}
    return [name.id for name in names if isinstance(name.ctx, ast.Store) and name not in inner]


def _text_of(node: ast.stmt, lines: list[str]) -> str:
    """As it was written if it can be, since the node's owner will read it."""
    if node.col_offset > 0 or not isinstance(node, _DEFINITIONS):
        return ast.unparse(node)
    first = min(part.lineno for part in (node, *node.decorator_list))
    return "\n".join(lines[first - 1 : node.end_lineno])


def _literal(value: Any) -> str | None:
    """A plain value goes as it now is, so a node need not run the code that found it."""
    if isinstance(value, set | frozenset):  # Its order would change the plan's hash.
        items = sorted(filter(None, map(_literal, value)))
        return f"{type(value).__name__}([{', '.join(items)}])" if len(items) == len(value) else None
    if value is None or type(value) in (bool, int, float, str, bytes, list, tuple, dict):
        with suppress(ValueError, SyntaxError, RuntimeError):
            if ast.literal_eval(repr(value)) == value:
                return repr(value)
    return None


def _globals_in(text: str) -> set[str]:
    tables = [symtable.symtable(text, "<plan>", "exec")]
    for table in tables:
        tables += table.get_children()
    symbols = (symbol for table in tables for symbol in table.get_symbols())
    return {s.get_name() for s in symbols if s.is_global() and s.is_referenced()}
