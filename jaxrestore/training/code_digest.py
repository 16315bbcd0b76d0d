"""Digests the code of a config's plugin components, so that a resumed run can detect edits.

A digest covers the syntax tree of a component's definition and of every top-level definition
that it references, across the user's own modules. It ignores comments, docstrings, formatting,
file locations and unreferenced statements, such as the assignment to `config`.
"""

import ast
import contextlib
import inspect
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrestore.architectures import Block
from jaxrestore.config import Config
from jaxrestore.config.base import BaseConfig
from jaxrestore.config.registry import Component
from jaxrestore.data.cache import compute_digest
from jaxrestore.models import scan_orders
from jaxrestore.plugins import DegradationStep, Loss, Mixer

_BUILTIN_PACKAGES = ("jaxrestore", "jaxscan", "builtins", "abc", "typing")
_FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_ALL_NAMES = "*"

type _Import = tuple[str, int, str]
"""A module name, its relative import level, and the name that is imported from it."""


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _serialize_node(node: object) -> object:
    """Omits empty fields, which differ between Python versions, unlike `ast.dump`."""
    if isinstance(node, list):
        return [_serialize_node(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, _serialize_node(value)) for name, value in ast.iter_fields(node)]
    return type(node).__name__, sorted((name, value) for name, value in fields if value)


def _find_global_names(node: ast.AST) -> set[str]:
    """Returns the names that `node` reads, except the local variables of its functions."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    names = set[str]().union(*map(_find_global_names, ast.iter_child_nodes(node)))
    if isinstance(node, _FUNCTION_NODES):
        parameters = {child.arg for child in ast.walk(node.args) if isinstance(child, ast.arg)}
        return (names - parameters) | _find_global_names(node.args)
    return names


def _get_base_name(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _iterate_modified_names(node: ast.AST, imported: set[str]) -> Iterator[str]:
    """Yields the top-level names that `node` binds, or mutates as in `table.append(1)`."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
        return
    if isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(getattr(node, "ctx", None), ast.Store):
        yield _get_base_name(node)
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        function = node.value.func
        if isinstance(function, ast.Attribute) and _get_base_name(function) not in imported:
            yield _get_base_name(function)
    for child in ast.iter_child_nodes(node):
        yield from _iterate_modified_names(child, imported)


def _iterate_statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields one import statement for each imported name, and unwraps a `__main__` guard."""
    for node in body:
        if isinstance(node, ast.Import):
            yield from (ast.Import([alias]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (ast.ImportFrom(node.module, [alias], node.level) for alias in node.names)
        elif isinstance(node, ast.If) and "__name__" in _find_global_names(node.test):
            yield from _iterate_statements(node.body)
        else:
            yield node


def _index_definitions(path: Path) -> dict[str, list[ast.stmt]]:
    statements = list(_iterate_statements(ast.parse(path.read_bytes()).body))
    imports = (node for node in statements if isinstance(node, ast.Import | ast.ImportFrom))
    imported = {name for node in imports for name in _iterate_modified_names(node, set())}
    definitions: dict[str, list[ast.stmt]] = {}
    for statement in statements:
        for name in set(_iterate_modified_names(statement, imported)):
            definitions.setdefault(name, []).append(statement)
    return definitions


def _iterate_imports(statement: ast.stmt) -> Iterator[_Import]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            yield from ((alias.name, 0, _ALL_NAMES) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield node.module or "", node.level, alias.name
                yield f"{node.module or ''}.{alias.name}".lstrip("."), node.level, _ALL_NAMES


def _find_module_file(module: str, level: int, importer: Path) -> Path | None:
    """Returns the source file of one of the user's modules, or None for a library."""
    if not level and module.partition(".")[0] in _BUILTIN_PACKAGES:
        return None
    if not level and (loaded := getattr(sys.modules.get(module), "__file__", None)):
        path = Path(loaded).resolve()
        is_library = path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve()) or any(
            part in ("site-packages", "dist-packages") for part in path.parts
        )
        return path if path.suffix == ".py" and not is_library else None
    base = importer.parents[max(level - 1, 0)].joinpath(*module.split("."))
    candidates = base / "__init__.py", base.with_suffix(".py")
    return next(filter(Path.is_file, candidates), None)


def _collect_definitions(root_path: Path, root_name: str) -> list[str]:
    """Returns the serialized definitions that `root_name` references, directly or not."""
    modules: dict[Path, dict[str, list[ast.stmt]]] = {}
    pending = [(root_path, root_name)]
    visited: set[tuple[Path, str]] = set()
    serialized = []
    while pending:
        path, name = item = pending.pop()
        if item in visited:
            continue
        visited.add(item)
        if path not in modules:
            modules[path] = _index_definitions(path)
        statements = modules[path].get(name, [])
        if name == _ALL_NAMES:
            pending += [(path, other) for other in modules[path]]
        elif not statements:  # A builtin, a local variable, or a name from a star import.
            statements = modules[path].get(_ALL_NAMES, [])
        if statements:
            serialized.append(ascii(_serialize_node(statements)))
        for statement in statements:
            pending += [(path, other) for other in _find_global_names(statement)]
            for module, level, imported_name in _iterate_imports(statement):
                if module_path := _find_module_file(module, level, path):
                    pending.append((module_path, imported_name))
    return serialized


def _serialize_definition(definition: Any) -> list[str]:
    """Takes a class or a function. Without a module file, as in a notebook, reads its methods."""
    if definition.__module__.partition(".")[0] in _BUILTIN_PACKAGES:
        return []
    path = getattr(sys.modules.get(definition.__module__), "__file__", None)
    with contextlib.suppress(OSError, SyntaxError):
        if path:
            return _collect_definitions(Path(path), definition.__qualname__.partition(".")[0])
    serialized = []
    for function in filter(inspect.isfunction, (definition, *vars(definition).values())):
        with contextlib.suppress(OSError, SyntaxError):  # Generated methods have no source.
            tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
            serialized.append(ascii(_serialize_node(tree)))
    return serialized


def _iterate_components(value: object) -> Iterator[tuple[str, list[Any]]]:
    """Yields the label of each component in `value`, with the classes or function defining it."""
    if isinstance(value, Component):
        yield f"{value.registry_name} {value.kind}", list(type(value).__mro__)
    if isinstance(value, Block) and isinstance(value.mixer, str):  # A mixer with no fields.
        yield from _iterate_components(Mixer.parse(value.mixer))
    if isinstance(value, BaseConfig):
        value = tuple(vars(value).values())
    if isinstance(value, tuple):
        for item in value:
            yield from _iterate_components(item)
    elif isinstance(value, str) and (function := scan_orders.get_curve_function(value)):
        yield f"scan order {value}", [function]


def digest_components(config: Config) -> dict[str, str]:
    """Returns a digest for each plugin component that affects the trained weights."""
    degradation_steps = DegradationStep.parse_list(config.data.degradation.extra)
    components = (config.model, *Loss.parse_list(config.loss), *degradation_steps)
    digests = {}
    for label, definitions in _iterate_components(components):
        if serialized := {text for item in definitions for text in _serialize_definition(item)}:
            digests[label] = compute_digest(sorted(serialized))
    return digests
