"""The import rules of docs/contributing.md."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxmem

PACKAGE = Path(jaxmem.__file__).parent
SOURCES = sorted((PACKAGE / "_src").rglob("*.py"))
PARTS = """
    errors version sizes files hooks progress terminal compat jaxprs calls autodiff cost rewrites
    planning reports api numpyro watch guard cli public
"""


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part_of(path):
    return path.relative_to(PACKAGE / "_src").parts[0].removesuffix(".py")


def test_a_part_imports_only_from_the_parts_above_it():
    order = ["__init__", *PARTS.split()]
    for path in SOURCES:
        for name in imports(path):
            if name.split(".")[0] == "jaxmem":
                _, private, part, *_ = name.split(".")
                assert private == "_src"
                assert order.index(part) <= order.index(part_of(path)), f"{path} imports {name}"


def test_only_compat_knows_private_jax_names():
    users = {
        part_of(path) for path in SOURCES if re.search(r"jax\._src|Private\(", path.read_text())
    }
    assert users == {"compat"}


def test_only_the_device_asks_which_backend_this_is():
    assert {path.name for path in SOURCES if "default_backend" in path.read_text()} == {"device.py"}


@pytest.mark.parametrize("path", sorted(PACKAGE.glob("*.py")), ids=lambda path: path.name)
def test_public_modules_only_export(path):
    definitions = (ast.FunctionDef, ast.ClassDef)
    assert not [
        node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, definitions)
    ]


def test_importing_jaxmem_loads_nothing_optional_and_starts_no_device():
    script = (
        "import sys, jax, jaxmem\n"
        "[getattr(jaxmem, name) for name in [*jaxmem.__all__, 'testing']]\n"
        "assert not {'numpyro', 'equinox', 'rich', 'jinja2'} & set(sys.modules)\n"
        "jax.config.update('jax_num_cpu_devices', 2)\n"  # raises once a device is up
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_names_that_load_lazily_are_those_that_are_exported():
    assert dir(jaxmem) == sorted(jaxmem.__all__)
