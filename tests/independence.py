"""Finds the names that one package takes from another, and holds them against the other's `__all__`."""

import ast
import importlib
import importlib.util
import inspect


def _is_foreign(module, own):
    top = module.partition(".")[0]
    return top != own and (top == "ferrule" or top.startswith("ferrule_"))


def _inner_module(module, name):
    """The module that `from module import name` gives, if it gives one. Other lazy names stay unloaded."""
    if name in vars(module):
        return vars(module)[name] if inspect.ismodule(vars(module)[name]) else None
    path = f"{module.__name__}.{name}"
    return importlib.import_module(path) if hasattr(module, "__path__") and importlib.util.find_spec(path) else None


def taken_names(source, own):
    """(module, name) for each import from another Ferrule package, and each attribute of a module so imported."""
    nodes = list(ast.walk(ast.parse(source)))
    modules = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in (alias for alias in node.names if _is_foreign(alias.name, own)):
                bound = alias.name if alias.asname else alias.name.partition(".")[0]
                modules[alias.asname or bound] = importlib.import_module(bound)
        elif isinstance(node, ast.ImportFrom) and not node.level and _is_foreign(node.module, own):
            home = importlib.import_module(node.module)
            for alias in node.names:
                yield home, alias.name
                if (found := _inner_module(home, alias.name)) is not None:
                    modules[alias.asname or alias.name] = found

    def module_at(node):
        if isinstance(node, ast.Attribute) and (outer := module_at(node.value)) is not None:
            return _inner_module(outer, node.attr)
        return modules.get(node.id) if isinstance(node, ast.Name) else None

    for node in nodes:
        if isinstance(node, ast.Attribute) and (home := module_at(node.value)) is not None:
            yield home, node.attr


def is_public(module, name):
    """The core's root does not list its public modules. The import linter guards the others."""
    if name == "__version__" or name in getattr(module, "__all__", ()):
        return True
    return module.__name__ == "ferrule" and hasattr(_inner_module(module, name), "__all__")


def undeclared_names(source, own):
    return {f"{module.__name__}.{name}" for module, name in taken_names(source, own) if not is_public(module, name)}
