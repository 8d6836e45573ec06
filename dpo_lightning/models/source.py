"""Fingerprints of the user-defined code that an object runs, and of the values that this code reads."""

import ast
import dis
import hashlib
import importlib
import importlib.util
import linecache
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, lru_cache, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

VALUES_KEY = "attributes or hooks"
LIBRARY_PACKAGES = {"dpo_lightning", "torch", "torchvision", "timm", "transformers", "robustbench", "lightning"}
"""Packages that are identified by their behavior alone."""
HOOK_ATTRIBUTES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
ENTRY_POINTS = {"__call__", "forward", "perturb", "_modules", *HOOK_ATTRIBUTES}
MUTATING_METHODS = {"append", "extend", "insert", "update", "setdefault", "pop", "clear"}
MAX_DEPTH = 100
"""Depth of references beyond which values are not followed, which bounds the recursion."""
Scalar = str | bytes | int | float | complex | np.generic | PurePath | Enum | range | slice | None


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


def _hash_array(value: Tensor | np.ndarray) -> str:
    """Hash an array. Floats are rounded to 8 bits of precision, since computed ones differ between machines."""
    if value.dtype.kind not in "fiub" if isinstance(value, np.ndarray) else value.is_meta:
        return str(value.shape)
    value = torch.tensor(value.astype(float)) if isinstance(value, np.ndarray) else value.detach().cpu()
    value = value.dequantize() if value.is_quantized else value.to_dense()
    value = value.bfloat16().view(torch.int16) if value.is_floating_point() else value
    return hashlib.sha256(value.numpy().tobytes()).hexdigest()


def _iterate_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code(constant)


@lru_cache(maxsize=256)
def _parse_source(text: str) -> tuple[list[ast.AST], set[CodeType]]:
    try:
        return list(ast.walk(ast.parse(text))), set(_iterate_code(compile(text, "", "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return [], set()


def _find_definitions(code: CodeType) -> tuple[list[ast.AST], bool]:
    """Return the definitions on the first line of `code`, and whether their file still compiles to `code`."""
    linecache.checkcache(code.co_filename)
    nodes, codes = _parse_source("".join(linecache.getlines(code.co_filename)))
    return [
        node
        for node in nodes
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and min(item.lineno for item in [node, *getattr(node, "decorator_list", [])]) == code.co_firstlineno
    ], code in codes


def _iterate_mutated_names(node: ast.AST) -> Iterator[str]:
    """Yield the variable, or the attribute with a leading dot, that a node modifies."""
    match node:
        case ast.Global(names) | ast.Nonlocal(names):
            yield from names
        case ast.Attribute(attr=name, ctx=ast.Store()):
            yield f".{name}"
        case ast.Call(ast.Attribute(attr="__setattr__") | ast.Name("setattr"), [_, ast.Constant(name), _]):
            yield f".{name!s}"
        case ast.Subscript(owner, ctx=ast.Store()) | ast.Call(ast.Attribute(owner)):
            if isinstance(node, ast.Subscript) or getattr(node.func, "attr", None) in MUTATING_METHODS:
                yield f".{owner.attr}" if isinstance(owner, ast.Attribute) else getattr(owner, "id", "")


class _SourceCollector:
    """Walks the objects that are reachable from some roots, and collects the text of the user-defined functions."""

    def __init__(self, packages: set[str], is_model: bool) -> None:
        self._packages, self._is_model = packages, is_model
        self._used_names, self._mutated_names = set(ENTRY_POINTS), set[str]()
        self._texts: dict[str, list[str]] = defaultdict(list)
        self._visited: dict[int, tuple[Any, str]] = {}
        self._is_final_pass, self._depth = False, 0

    def collect_hashes(self, roots: Iterable[Any]) -> dict[str, str]:
        """Walk until no further name is found to be in use, and once more to hash arrays and files."""
        while True:
            name_count = len(self._used_names) + len(self._mutated_names)
            self._texts.clear()
            self._visited.clear()
            values = self._describe_value(list(roots))
            if not self._texts:
                return {}
            if self._is_final_pass:
                return {name: _hash_text(str(texts)) for name, texts in self._texts.items()} | {VALUES_KEY: values}
            self._is_final_pass = name_count == len(self._used_names) + len(self._mutated_names)

    def _is_user_module(self, name: str | None) -> bool:
        package = (name or "__main__").partition(".")[0]
        if package in LIBRARY_PACKAGES | sys.stdlib_module_names:
            return False
        spec = getattr(sys.modules[package], "__spec__", None) if package in sys.modules else None
        with suppress(ImportError, ValueError):
            spec = spec or importlib.util.find_spec(package)
        location = f"{spec.origin} {spec.submodule_search_locations}" if spec else ""
        return package in self._packages or not ("site-packages" in location or "dist-packages" in location)

    def _describe_variables(self, variables: Mapping[str, Any], prefix: str = ".") -> str:
        """Describe `variables`, except for those that the code modifies itself, such as caches and counters."""
        names = (n for n in sorted(variables) if prefix + n not in self._mutated_names or callable(variables[n]))
        return ",".join(f"{name}={text}" for name in names if (text := self._describe_value(variables[name])))

    def _select_used(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        return {name: variables[name] for name in self._used_names & variables.keys()}

    def _import_modules(self, node: ast.AST, package: str | None) -> list[ModuleType]:
        """Return the user's modules that an import statement within a function names."""
        names, modules = [alias.name for alias in getattr(node, "names", [])], []
        with suppress(Exception):  # The import may be optional, and a name may be a module's attribute.
            if isinstance(node, ast.ImportFrom):
                parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names = [parent, *(f"{parent}.{name}" for name in names)]
            for name in filter(self._is_user_module, names):
                modules.append(importlib.import_module(name))
        return modules

    def _describe_function(self, function: FunctionType) -> str:
        code, namespace, variables = function.__code__, function.__globals__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                variables[name] = cell.cell_contents
        if not self._is_user_module(namespace.get("__name__")):
            # A library's decorator, such as `torch.no_grad`, may wrap a user's function.
            functions = (value for value in variables.values() if isinstance(value, FunctionType | MethodType))
            return "".join([function.__name__, *map(self._describe_value, functions)])
        codes, (definitions, is_current) = list(_iterate_code(code)), _find_definitions(code)
        names = {name for item in codes for name in item.co_names}
        constants = [constant for item in codes for constant in item.co_consts if not isinstance(constant, CodeType)]
        self._used_names |= names | {constant for constant in constants if isinstance(constant, str)}
        nodes = [node for definition in definitions for node in ast.walk(definition)]
        instructions = (instruction for item in codes for instruction in dis.get_instructions(item))
        global_names = {item.argval for item in instructions if item.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        variables |= {name: namespace[name] for name in global_names & namespace.keys()}
        if not function.__name__.startswith(("__init__", "__post_init__", "set_")):
            mutated_names = (name for node in nodes for name in _iterate_mutated_names(node))
            self._mutated_names.update(name for name in mutated_names if name in variables or name.startswith("."))
        imports = (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
        modules = [module for node in imports for module in self._import_modules(node, namespace.get("__package__"))]
        # Bytecode depends on the Python release, so it only stands in for missing or outdated source.
        bytecode = [constants, [(item.co_code, item.co_names) for item in codes]]
        text = list(map(ast.unparse, definitions)) if is_current else bytecode
        values = [text, function.__defaults__, function.__kwdefaults__, modules]
        self._texts[code.co_qualname].append(self._describe_value(values) + self._describe_variables(variables, ""))
        return code.co_qualname

    def _describe_class(self, cls: type) -> str:
        if self._is_user_module(cls.__module__):
            # A network's training code is not in use. Any method of another class may be called by a library.
            members = self._select_used(vars(cls)) if issubclass(cls, nn.Module) else vars(cls)
            self._mutated_names.update(f".{name}" for name in members if isinstance(members[name], cached_property))
            is_generated = getattr(getattr(members.get("__init__"), "__code__", None), "co_filename", "") == "<string>"
            special_names = {"__call__", "__getitem__", "__post_init__", *([] if is_generated else ["__init__"])}
            members = {
                name: member.func if isinstance(member, cached_property) else member
                for name, member in members.items()
                if name in special_names or not name.startswith(("__", "_abc_"))
            }
            text = self._describe_value(cls.__bases__) + self._describe_variables(members)
            self._texts[f"{cls.__module__}.{cls.__qualname__}"].append(text)
        return cls.__qualname__

    def _describe_instance(self, value: Any) -> str:
        cls, attributes = type(value), dict(getattr(value, "__dict__", {}))
        attributes |= {name: getattr(value, name, None) for name in getattr(cls, "__slots__", ())}
        used_attributes = self._select_used(attributes)
        for name in HOOK_ATTRIBUTES & used_attributes.keys():  # Their keys count the hooks of the whole process.
            used_attributes[name] = list(attributes[name].values()) or ""
        if not self._is_user_module(cls.__module__) and (callable(value) or cls.__module__.startswith("dpo_lightning")):
            # A library's settings differ between its releases, which must not change a model.
            public = {name: item for name, item in attributes.items() if name[0] != "_" or name == "__wrapped__"}
            used_attributes |= {name: item for name, item in public.items() if callable(item) or not self._is_model}
        elif not self._is_user_module(cls.__module__) and "Namespace" not in cls.__name__:
            return cls.__name__
        used_attributes.pop("training", None)
        if isinstance(value, nn.Module) and self._is_final_pass:
            used_attributes |= {name: item for name, item in value.state_dict().items() if "." not in name}
        has_name = self._is_user_module(cls.__module__) or not self._is_model
        names = [cls if has_name else None, getattr(value, "__name__", None)]
        return self._describe_value(names) + self._describe_variables(used_attributes)

    def _describe_reference(self, value: Any) -> str:
        match value:
            case dict():
                return str([(self._describe_value(key), self._describe_value(item)) for key, item in value.items()])
            case list() | tuple() | set() | frozenset():
                texts = list(map(self._describe_value, value))
                return str(texts if isinstance(value, list | tuple) else sorted(texts))
            case Tensor() | np.ndarray():
                return _hash_array(value) if self._is_final_pass else ""
            case FunctionType():
                return self._describe_function(value)
            case type():
                return self._describe_class(value)
            case ModuleType():
                is_user_defined = self._is_user_module(value.__name__)
                return self._describe_variables(self._select_used(vars(value)), "") if is_user_defined else ""
            case MethodType() | staticmethod() | classmethod():
                return self._describe_value([value.__func__, getattr(value, "__self__", None)])
            case property():
                return self._describe_value(value.fget)
            case partial():
                return self._describe_value([value.func, value.args, value.keywords])
        return self._describe_instance(value)

    def _describe_scalar(self, value: Scalar) -> str:
        if isinstance(value, str | PurePath) and not self._is_model and self._is_final_pass and os.path.isfile(value):
            with open(value, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        if isinstance(value, PurePath) or (isinstance(value, str) and os.path.isabs(value)):
            return "path" if self._is_model else PurePath(value).name
        value = value.item() if isinstance(value, np.generic) else value
        return f"{value:.10g}" if isinstance(value, float) else repr(value)

    def _describe_value(self, value: Any) -> str:
        """Return a machine-independent description of `value`, and collect the code that it refers to."""
        if isinstance(value, Scalar):
            return self._describe_scalar(value)
        if id(value) not in self._visited and self._depth <= MAX_DEPTH:
            self._visited[id(value)] = value, ""  # The reference keeps the ID from being reused.
            self._depth += 1
            self._visited[id(value)] = value, _hash_text(self._describe_reference(value))
            self._depth -= 1
        return self._visited.get(id(value), (None, ""))[1]


def fingerprint_source(*roots: Any, is_model: bool = False) -> dict[str, str]:
    """Hash the user-defined code that `roots` run, independently of paths, comments and unused definitions.

    It covers the classes and functions in use, hooks, and the attributes, closure values and globals that they read.
    Variables that the code modifies itself, such as caches and counters, are excluded.

    Args:
        roots: Instances, classes or functions. Their packages count as user-defined even if they are installed.
        is_model: Whether to omit the settings of library objects, and the content of the files that values name.

    Returns:
        A hash for each class and function, by name. It is empty if `roots` run only library code.
    """
    packages = {str(getattr(root, "__module__", "")).partition(".")[0] for root in roots}
    return _SourceCollector(packages, is_model).collect_hashes(roots)
