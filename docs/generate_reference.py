"""Write docs/api.md and docs/settings.md from the code. `make docs` runs this."""

import ast
import inspect
import re
import textwrap
from itertools import pairwise
from pathlib import Path

from simyard import services
from simyard.controllers.planners.belief.finite import FinitePOMDP
from simyard.controllers.planners.belief.search import BeliefSearch
from simyard.controllers.policies.policy import Policy
from simyard.services.presentation import listing
from simyard.sims.arm.manipulation.task import ManipulationWorld

NOTICE = "`make docs` generates this page from the code."
# The classes that users meet outside `simyard.services`, with the members that they may rely on.
OTHER_CLASSES = {
    Policy: ("__call__", "reset", "reset_envs", "act"),
    FinitePOMDP: ("__init__", "branches"),
    BeliefSearch: ("__init__", "bounds", "search", "follow"),
    ManipulationWorld: (
        "compute_fields",
        "compute_reward_terms",
        "get_field_sizes",
        "is_solved",
        "sample_episodes",
    ),
}


def parse_definition(function_or_class):
    return ast.parse(textwrap.dedent(inspect.getsource(function_or_class))).body[0]


def format_signature(node, name):
    parameters = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args)).replace("=", " = ")
    return f"{name}({parameters}) -> {ast.unparse(node.returns)}"


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        f"| {' | '.join(' '.join(cell.split()).replace('|', r'\|') for cell in line)} |"
        for line in lines
    )


def iterate_members(class_node):
    """Yield the name, declaration and docstring of each method and class attribute."""
    for node, next_node in pairwise([*class_node.body, None]):
        if isinstance(node, ast.FunctionDef):
            decorators = " ".join(map(ast.unparse, node.decorator_list))
            declaration = format_signature(node, node.name)
            if "property" in decorators:
                declaration = f"{node.name}: {ast.unparse(node.returns)}"
            prefix = "Abstract. " if "abstractmethod" in decorators else ""
            yield node.name, declaration, prefix + (ast.get_docstring(node) or "")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            docstring = next_node.value.value if isinstance(next_node, ast.Expr) else ""
            yield target.id, ast.unparse(node), docstring


def render_function(name, function):
    node = parse_definition(function)
    # One parameter a line. Every parameter is annotated, unlike a type's arguments.
    signature = re.sub(r"(?<=[(,]) ?(?=\*|\w+: )", "\n    ", format_signature(node, name))
    signature = signature.replace(") -> ", ",\n) -> ")
    return [f"### {name}", f"```py\n{signature}\n```", ast.get_docstring(node)]


def render_class(name, documented_class, member_names=None):
    node = parse_definition(documented_class)
    blocks = [f"### {name}", ast.get_docstring(node)]
    if member_names:
        blocks.append(f"It is defined in `{documented_class.__module__}`.")
    elif issubclass(documented_class, Exception):
        blocks.append(f"It extends `{documented_class.__bases__[-1].__name__}`.")
    rows = [
        (f"`{declaration}`", docstring)
        for member_name, declaration, docstring in iterate_members(node)
        if (member_name in member_names if member_names else not member_name.startswith("_"))
    ]
    return [*blocks, format_table(("Member", "Description"), rows)] if rows else blocks


def render_api_reference():
    exports = {name: getattr(services, name) for name in services.__all__}
    blocks = ["# API reference", NOTICE, inspect.getdoc(services), "## Functions"]
    for name, export in exports.items():
        if inspect.isfunction(export):
            blocks += render_function(name, export)
    blocks.append("## Classes")
    for name, export in exports.items():
        if inspect.isclass(export):
            blocks += render_class(name, export)
    blocks.append("## Classes in other modules")
    for other_class, member_names in OTHER_CLASSES.items():
        blocks += render_class(other_class.__name__, other_class, member_names)
    return "\n\n".join(blocks) + "\n"


def render_settings(fields):
    rows = [
        (f"`{key}`", f"`{listing.format_value(field['default'])}`", field["help"])
        for key, field in fields.items()
    ]
    return format_table(("Setting", "Default", "Description"), rows)


def render_settings_reference():
    entries = listing.build_listing()
    blocks = [
        "# Settings reference",
        f"{NOTICE} `simyard list NAME` prints one section, and "
        "[Commands](commands.md#settings) explains how to set a value.",
    ]
    for group in listing.SETTING_GROUPS:
        fields = listing.build_listing(group)["settings"]
        blocks += [f"## {group.title()} settings", render_settings(fields)]
    for category, title in listing.CATEGORY_TITLES.items():
        blocks.append(f"## {title}s")
        first_name_by_table = {}
        for name, entry in entries[category].items():
            blocks += [f"### {title} {name}", entry["summary"].rstrip(".") + "."]
            if category == "tasks":
                facts = listing.describe_task(entry).items()
                blocks.append("\n".join(f"- {label}: {text}" for label, text in facts))
            table = render_settings(entry["settings"])
            first_name = first_name_by_table.setdefault(table, name)
            blocks.append(table if first_name == name else f"It has the settings of {first_name}.")
            if presets := entry.get("presets"):
                rows = [
                    [f"`{cell}`" for cell in row] for row in map(listing.describe_preset, presets)
                ]
                blocks += [f"{listing.PRESETS_TITLE}:", format_table(("When", "Values"), rows)]
    return "\n\n".join(blocks) + "\n"


RENDERERS = {"api.md": render_api_reference, "settings.md": render_settings_reference}

if __name__ == "__main__":
    for page_name, render_page in RENDERERS.items():
        Path(__file__).with_name(page_name).write_text(render_page())
