"""Every block of the manual runs as it is written, in a folder that looks like a checkout."""

import functools
import re
import sys
from pathlib import Path

import pytest

from tests.system.manual import parsing, recipes, stand_ins
from tests.system.manual.pages import PAGES, ROOT, Block, blocks, spans
from tests.system.manual.shell import Shell

pytestmark = pytest.mark.slow

BLOCKS = [block for page in PAGES for block in blocks(page)]
CHECKOUT = ("benchmarks", "docs", "examples", "pyproject.toml", "tests")


def is_quick(block):
    """Each command takes seconds to import PyTorch, so the default suite runs only what a newcomer meets first."""
    return block.page in ("README.md", "docs/serving.md") or block.language == "console"


def run_here(block):
    return [command for command in recipes.commands_of(block) if recipes.runs_here(command)]


def check_exists(runner):
    if runner.startswith("make "):
        parsing.check(runner)
    else:
        file, test = runner.split("::")
        assert f"\ndef {test}(" in (ROOT / file).read_text(), runner


def check_is_covered(block):
    advice = f"Nothing runs {block}. Say how in tests/system/manual/recipes.py."
    if not (commands := recipes.commands_of(block)):
        assert (block.page, block.language) in recipes.READ_BY, advice
        check_exists(recipes.READ_BY[block.page, block.language])
    for command in commands:
        parsing.check(command)
        if not recipes.runs_here(command):
            assert recipes.runner_of(command), advice
            check_exists(recipes.runner_of(command))


def check_output(printed, shown):
    """A line of `...` stands for any lines."""
    pieces = re.split(r"^ *\.\.\.\n", shown, flags=re.M)
    assert re.fullmatch("(?:.*\n)*?".join(map(re.escape, pieces)), printed), f"It now prints:\n{printed}"


@pytest.fixture(scope="module")
def follow(tiny, tmp_path_factory):
    @functools.cache
    def folder_for(published):
        folder = stand_ins.write(tmp_path_factory.mktemp("manual"), tiny, published)
        for name, target in {".venv": sys.prefix, **{name: ROOT / name for name in CHECKOUT}}.items():
            (folder / name).symlink_to(target)
        return folder

    def follow(block, published):
        folder = folder_for(published)
        (folder / f"block.{block.language}").write_text(recipes.file_of(block))
        shown = dict(recipes.output(block)) if block.language == "console" else {}
        with Shell(folder, Path(sys.prefix), **({} if published else {"HF_HUB_OFFLINE": "1"})) as shell:
            for command in run_here(block):
                printed = shell.run(recipes.shortened(command))
                assert 'data: {"error"' not in printed
                if command in shown:
                    check_output(printed, shown[command])

    return follow


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_something_runs_the_block_and_its_flags_parse(block):
    check_is_covered(block)


@pytest.mark.parametrize("block", [block for block in BLOCKS if run_here(block) and is_quick(block)], ids=str)
def test_the_block_runs_on_tiny_models(block, follow):
    follow(block, published=False)


@pytest.mark.sweep
@pytest.mark.real
@pytest.mark.parametrize("block", [block for block in BLOCKS if run_here(block)], ids=str)
def test_the_block_runs_on_published_models(block, follow):
    follow(block, published=True)


@pytest.mark.sweep
def test_the_scripts_that_do_not_run_here_take_their_flags():
    named = {command for block in BLOCKS for command in recipes.commands_of(block) if not recipes.runs_here(command)}
    named |= {span for page in PAGES for span in spans(page) if span.startswith("make ") and "=" in span}
    assert sum(map(parsing.check_scripts, sorted(named)))


def test_no_recipe_outlives_its_block():
    commands = [command for block in BLOCKS for command in recipes.commands_of(block)]
    for pattern in [*recipes.RUN_BY, *recipes.SHORTENED]:
        assert any(re.search(pattern, command) for command in commands), pattern
    assert {*recipes.READERS, *recipes.READ_BY} <= {(block.page, block.language) for block in BLOCKS}


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("yaml", "key: value"),
        ("", "seamline plan MODEL"),
        ("sh", "docker run seamline"),
        ("sh", "seamline serve MODEL --device cuda --no-such-flag"),
        ("sh", "make no-such-target"),
        ("sh", "make bench NO_SUCH_VARIABLE=1"),
        ("sh", "pip install '.[no-such-extra]'"),
        ("sh", "pip install 'seamline[cuda]'"),
    ],
)
def test_a_new_block_that_is_wrong_or_that_nothing_runs_fails(language, text):
    with pytest.raises(AssertionError):
        check_is_covered(Block("docs/new.md", 1, language, text))


def test_shown_output_may_skip_lines_and_change_none():
    check_output("a\nb\nc\n", "a\n...\nc\n")
    for shown in ("a\nc\n", "a\n...\nd\n", "a\nb\n"):
        with pytest.raises(AssertionError):
            check_output("a\nb\nc\n", shown)
