"""Write docs/api.md from the docstrings and signatures of the public names. A test keeps it current."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """# API

This page is generated from the source by `python scripts/api_docs.py`. [Concepts](concepts.md) defines its
terms, and [A method's life](own-method.md#a-methods-life) says when each hook runs.
"""
SECTIONS = {
    "Serving prompts": [
        *(f"chunkreuse:{name}" for name in ("Engine", "Prompt", "Text", "Chunk", "StoreConfig", "Eviction")),
        "chunkreuse.methods:Served",
    ],
    "What the engine gives back": [
        "chunkreuse.engine.session:Session",
        "chunkreuse.engine.generation:Generation",
        "chunkreuse.engine.generation:Usage",
        "chunkreuse.engine.result:Result",
    ],
    "Writing a method": [
        "chunkreuse:Method",
        *(f"chunkreuse.methods:{name}" for name in ("ChunkMethod", "Selector", "EditMethod", "Trainable")),
        *(f"chunkreuse.methods:{name}" for name in ("Plan", "Hit", "Repair")),
        "chunkreuse.conformance:check_method",
    ],
    "What a method's hooks are given": [
        f"chunkreuse.methods:{name}" for name in ("Cache", "Encoding", "Request", "Layer", "Sample", "Frozen")
    ],
    "Writing a task": [f"chunkreuse.tasks:{name}" for name in ("Task", "Example", "Skipped")],
}
INTERNAL = {
    "Engine": {"decode_batch", "exclusive", "full_prefill", "scheduler", "serve"},
    "Session": {"lossless_plan", "request", "turn"},
    "Result": {"computed_slots", "decoding", "repair", "request", "spent"},
    "Usage": {"after_repair_of"},
    "Plan": {"pieces", "repaired_prefix"},
    "Cache": {"offer"},
    "Layer": {"add_", "unrotate_"},
}


def page() -> str:
    parts = [INTRODUCTION]
    for title, names in SECTIONS.items():
        parts += f"## {title}\n", *map(_entry, names)
    return "\n".join(parts)


def _entry(name: str) -> str:
    source = textwrap.dedent(inspect.getsource(resolve_name(name)))
    (node,) = ast.parse(source).body
    assert isinstance(node, ast.ClassDef | ast.FunctionDef)
    heading = _signature(node) if isinstance(node, ast.FunctionDef) else node.name
    parts = [f"### `{name.partition(':')[0]}.{heading}`", ast.get_docstring(node)]
    if isinstance(node, ast.ClassDef):
        hidden = INTERNAL.get(node.name, set())
        members = _members(node, source.splitlines())
        parts.append("\n".join(line for key, line in members if key[0] != "_" and key not in hidden))
    return "\n\n".join(filter(None, parts)) + "\n"


def _members(node: ast.ClassDef, lines: list[str]) -> Iterator[tuple[str, str]]:
    """Give each field, each attribute that `__init__` annotates, and each documented method."""
    for child in node.body:
        if isinstance(child, ast.AnnAssign):
            yield _field(child, lines)
        elif isinstance(child, ast.FunctionDef) and child.name == "__init__":
            yield from (_field(each, lines) for each in child.body if isinstance(each, ast.AnnAssign))
        elif isinstance(child, ast.FunctionDef) and (about := ast.get_docstring(child)):
            yield child.name, f"- `{_signature(child)}`: {' '.join(about.split())}"


def _field(node: ast.AnnAssign, lines: list[str]) -> tuple[str, str]:
    name = ast.unparse(node.target).removeprefix("self.")
    default = f" = {ast.unparse(node.value)}" if node.value and isinstance(node.target, ast.Name) else ""
    comments = [lines[(node.end_lineno or node.lineno) - 1].partition("  # ")[2]]
    above = node.lineno - 2
    while lines[above].lstrip().startswith("# "):
        comments.insert(0, lines[above].lstrip()[2:])
        above -= 1
    about = " ".join(filter(None, comments))
    return name, f"- `{name}: {ast.unparse(node.annotation)}{default}`" + f": {about}" * bool(about)


def _signature(node: ast.FunctionDef) -> str:
    returns = ast.unparse(node.returns) if node.returns else "None"
    if any("property" in ast.unparse(each) for each in node.decorator_list):
        return f"{node.name}: {returns}"
    node.args.args = [each for each in node.args.args if each.arg not in ("self", "cls")]
    arguments = ast.unparse(node.args).replace("=", " = ")
    return f"{node.name}({arguments})" + f" -> {returns}" * (returns != "None")


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
