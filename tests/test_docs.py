"""The manual's links resolve, and its commands, settings and examples are valid."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from simyard.services import train
from simyard.services.cli import app
from simyard.services.cli.options import parse_set_options
from simyard.services.presentation.listing import build_listing

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def find_code_blocks(page, language):
    return [
        code
        for block_language, code in CODE_BLOCK_PATTERN.findall(page.read_text())
        if block_language == language
    ]


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK_PATTERN.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def iterate_commands():
    for page in PAGES:
        for block in find_code_blocks(page, "sh"):
            for line in re.split(r"\n|&&", block.replace("\\\n", "")):
                if line.strip().startswith("simyard "):
                    yield shlex.split(line, comments=True)[1:]


def test_links_resolve():
    broken = []
    for page in PAGES:
        text = re.sub("`.*?`", "", CODE_BLOCK_PATTERN.sub("", page.read_text()))
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in find_anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_readme_lists_every_page():
    listed = set(re.findall(r"docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert listed == {page.name for page in PAGES[1:]}


@pytest.mark.parametrize("page_name", ["api.md", "settings.md"])
def test_generated_reference_is_current(page_name):
    render_page = runpy.run_path(ROOT / "docs/generate_reference.py")["RENDERERS"][page_name]
    assert (ROOT / "docs" / page_name).read_text() == render_page(), "Run `make docs`."


def iterate_parsed_commands():
    """Yield each command's arguments and parsed parameters. An unknown option raises."""
    for arguments in iterate_commands():
        command = typer.main.get_command(app)
        remaining = arguments
        while hasattr(command, "commands"):
            command = command.commands[remaining[0]]
            remaining = remaining[1:]
        yield arguments, command.make_context("simyard", list(remaining)).params


def get_general_setting_keys(listing):
    """Return the keys of all settings that do not belong to a task."""
    categories = "algorithms", "predictions", "planners"
    methods = [method for category in categories for method in listing[category].values()]
    return {key for group in (listing, *methods) for key in group["settings"]}


def test_settings_in_prose_and_tables_exist():
    listing = build_listing()
    valid_keys = get_general_setting_keys(listing)
    valid_keys |= {key for task in listing["tasks"].values() for key in task["settings"]}
    valid_keys.add("task.max_episode_steps")  # Passed through to `gymnasium.make`
    mentions = {
        (page.name, key)
        for page in PAGES
        for key in re.findall(
            r"[` ]((?:task|algo|cluster)\.[a-z]\w*)", CODE_BLOCK_PATTERN.sub("", page.read_text())
        )
    }
    assert len(mentions) > 100
    assert {(name, key) for name, key in mentions if key not in valid_keys} == set()


def test_documented_commands_are_valid():
    listing = build_listing()
    parsed_commands = list(iterate_parsed_commands())
    general_keys = get_general_setting_keys(listing)
    assert len(parsed_commands) > 50
    for arguments, parameters in parsed_commands:
        if task := listing["tasks"].get(parameters.get("task")):
            keys = set(re.findall(r"\b(?:task|algo|cluster)\.\w+", " ".join(arguments)))
            assert keys <= general_keys | set(task["settings"]), arguments


@pytest.mark.long
def test_documented_training_commands_run(tmp_path, monkeypatch):
    """Run each for a few steps, skipping those that need the reader's files or a cluster."""
    monkeypatch.chdir(ROOT)
    tasks = build_listing()["tasks"]
    completed_cases = set()
    for arguments, parameters in iterate_parsed_commands():
        if arguments[0] != "train" or parameters["task"] not in tasks or parameters["address"]:
            continue
        case = (
            parameters["task"],
            parameters["algo"],
            parameters["config"],
            tuple(parameters["assignments"] or ()),
            parameters["teacher"],
        )
        values = " ".join([*case[3], case[4] or ""])
        names_file = re.search(r"/|\.(csv|obj|txt|urdf|xacro|xml)|:", values)
        if case in completed_cases or names_file or parameters["demos"]:
            continue
        if parameters["config"] and not Path(parameters["config"]).exists():
            continue
        completed_cases.add(case)
        settings = parse_set_options(case[3]) | {"eval_episodes": 1, "video": False}
        short_run = {
            "steps": 2000,
            "workers": 0,
            "teacher": case[4],
            "out": tmp_path / str(len(completed_cases)),
            "progress": False,
        }
        assert train(case[0], algo=case[1], config=case[2], settings=settings, **short_run)["steps"]
    assert len(completed_cases) > 10


# Creates the files that a page's earlier commands would have written.
PAGE_SETUP_CODE = {
    "run-directory.md": "train('Pendulum-v1', out='runs/pendulum', **short_run)",
    "deployment.md": "export(train('arm-reach', **short_run)['run'], 'arm.onnx');"
    "import numpy; observations = numpy.zeros((2, 43), 'float32')",
}
SETUP_PREAMBLE = """from simyard.services import export, train
short_run = dict(steps=1, workers=0, settings={"eval_episodes": 1, "video": False})
"""


@pytest.mark.long
@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run(page, tmp_path):
    setup_code = SETUP_PREAMBLE + PAGE_SETUP_CODE[page.name] if page.name in PAGE_SETUP_CODE else ""
    code = "\n".join([setup_code, *find_code_blocks(page, "python")])
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=180)
