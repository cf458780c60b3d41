#!/usr/bin/env python3
"""Checks the direction of imports between the top-level modules of each workspace crate.

It fails if the modules of a crate form an import cycle, or if a module of a crate in `LAYERS`
imports a module of a later layer. `python3 -m doctest scripts/check_imports.py` tests it.
"""

import graphlib
import itertools
import re
import sys
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath

# Maps a module to each module that it imports, and that to one file with the import.
type ImportGraph = dict[str, dict[str, PurePath]]

# A module may import modules of its own layer and of earlier layers.
LAYERS = {
    "engine/broker": [
        {"error", "settings", "security", "quotas", "internal_topics", "listen", "log_throttle"},
        {"metadata", "volatile_storage", "admin_config"},
        {"context"},
        {"api"},
        {"connection"},
        {"standalone"},
        {"quorum", "reactor", "metrics"},
        {"startup", "server", "embedding"},
    ],
}

# Stands for the items that lib.rs or main.rs defines.
CRATE_ROOT = "crate root"

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|/\*.*?\*/|\bb?r(\#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL
)
TOKEN = re.compile(r"\w+|::|\S")


def tokenize_source(source: str) -> list[str]:
    """Returns the tokens of Rust `source`, without comments and string literals."""
    return TOKEN.findall(COMMENT_OR_LITERAL.sub(" ", source))


def expand_path(tokens: list[str], index: int) -> tuple[list[list[str]], int]:
    """Returns the paths of the use tree at `tokens[index]`, and the index that follows the tree.

    An alias is the last segment of its path.

    >>> expand_path(tokenize_source("a::{b, c::d as e};"), 0)
    ([['a', 'b'], ['a', 'c', 'd', 'e']], 11)
    """
    if tokens[index] == "{":
        paths = []
        index += 1
        while tokens[index] != "}":
            branches, index = expand_path(tokens, index)
            paths += branches
            index += tokens[index] == ","
        return paths, index + 1
    if tokens[index + 1] not in ("::", "as"):
        return [[tokens[index]]], index + 1
    suffixes, end = expand_path(tokens, index + 2)
    return [[tokens[index], *suffix] for suffix in suffixes], end


def find_root_names(source: str, module_depth: int) -> Iterator[str]:
    """Yields each name of the crate root that a module at `module_depth` refers to in `source`.

    >>> source = "use crate::{a::A, B}; use super::c; mod tests { use super::d; } // crate::e"
    >>> list(find_root_names(source, 1)), list(find_root_names(source, 2))
    (['a', 'B', 'c'], ['a', 'B'])
    """
    tokens = tokenize_source(source)
    # For each open brace, whether it opens an inline module.
    open_braces: list[bool] = []
    for index, token in enumerate(tokens):
        if token == "{":
            open_braces.append(tokens[index - 2] == "mod")
        elif token == "}":
            open_braces.pop()
        elif token in ("crate", "super") and tokens[index - 1] != "::" == tokens[index + 1]:
            depth = module_depth + sum(open_braces)
            prefix = ["crate"] if token == "crate" else ["super"] * depth
            for path in expand_path(tokens, index)[0]:
                if path[: len(prefix)] == prefix:
                    yield path[len(prefix)]


def build_graph(sources: Mapping[PurePath, str]) -> ImportGraph:
    """Returns the import graph of a crate. The keys of `sources` are relative to its src/.

    A name that the crate root re-exports counts as an import of the module that defines it.

    >>> graph = build_graph({
    ...     PurePath("lib.rs"): "mod a; mod b; pub use b::B; fn c() {}",
    ...     PurePath("a/mod.rs"): "use super::B;",
    ...     PurePath("b.rs"): "fn b() { crate::c(); }",
    ... })
    >>> {module: list(imports) for module, imports in graph.items()}
    {'crate root': ['a', 'b'], 'a': ['b'], 'b': ['crate root']}
    """
    root_file = next(file for file in sources if str(file) in ("lib.rs", "main.rs"))
    module_by_file = {file: PurePath(file.parts[0]).stem for file in sources if file != root_file}
    modules = sorted(set(module_by_file.values()))
    module_by_name = {module: module for module in modules}
    root_tokens = tokenize_source(sources[root_file])
    for index, token in enumerate(root_tokens):
        if token == "use":
            for path in expand_path(root_tokens, index + 1)[0]:
                first_segment = path[1] if path[0] in ("crate", "self") else path[0]
                # The empty name stands for another crate.
                module_by_name[path[-1]] = first_segment if first_segment in modules else ""

    graph: ImportGraph = {CRATE_ROOT: dict.fromkeys(modules, root_file)}
    for file, module in module_by_file.items():
        imports = graph.setdefault(module, {})
        module_depth = len(file.parts) - (file.name == "mod.rs")
        for name in find_root_names(sources[file], module_depth):
            imported_module = module_by_name.get(name, CRATE_ROOT)
            if imported_module not in (module, ""):
                imports.setdefault(imported_module, file)
    return graph


def find_cycle_errors(graph: ImportGraph) -> Iterator[str]:
    """Yields a description of one import cycle, if `graph` has any.

    >>> list(find_cycle_errors({"a": {"b": PurePath("a.rs")}, "b": {"a": PurePath("b.rs")}}))
    ['import cycle: a.rs imports b, b.rs imports a']
    """
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        edges = itertools.pairwise(reversed(error.args[1]))
        imports = (f"{graph[source][target]} imports {target}" for source, target in edges)
        yield "import cycle: " + ", ".join(imports)


def find_layer_errors(graph: ImportGraph, layers: list[set[str]]) -> Iterator[str]:
    """Yields each module of `graph` that has no layer, and each import of a later layer.

    >>> graph = {"a": {"b": PurePath("a.rs")}, "b": {}, "c": {}}
    >>> list(find_layer_errors(graph, [{"a"}, {"b"}]))
    ['a.rs imports b, which is in a later layer than a', 'module c is missing from LAYERS']
    """
    layer_by_module = {module: index for index, layer in enumerate(layers) for module in layer}
    for module, imports in graph.items():
        if module in layer_by_module:
            for target, file in imports.items():
                if layer_by_module.get(target, 0) > layer_by_module[module]:
                    yield f"{file} imports {target}, which is in a later layer than {module}"
        elif module != CRATE_ROOT:
            yield f"module {module} is missing from LAYERS"


def check_crate(workspace: Path, crate: str) -> Iterator[str]:
    """Yields the errors of the workspace member `crate`."""
    directory = workspace / crate / "src"
    files = sorted(directory.rglob("*.rs"))
    graph = build_graph({file.relative_to(directory): file.read_text() for file in files})
    yield from find_cycle_errors(graph)
    if crate in LAYERS:
        yield from find_layer_errors(graph, LAYERS[crate])


def main() -> int:
    workspace = Path(__file__).resolve().parent.parent
    crates = tomllib.loads((workspace / "Cargo.toml").read_text())["workspace"]["members"]
    errors = [f"{crate}: {error}" for crate in crates for error in check_crate(workspace, crate)]
    for error in errors:
        print(error, file=sys.stderr)
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
