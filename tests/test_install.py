"""Installed outside the checkout, with no C compiler, the package runs the README's example."""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def built_wheel(folder):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT)
    (wheel,) = folder.glob("*.whl")
    return wheel


def git_url(folder):
    """A repository of the working tree, so that changes are tested before they are committed."""
    shutil.copytree(ROOT / "src", folder / "src")
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    # The developer's own hooks and signing keys have no part in this.
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        run(*git, *arguments, cwd=folder, env=environment)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, pytest.param(git_url, marks=pytest.mark.soak)])
def test_installed_package_runs_the_first_example(source, tmp_path):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    example = re.search(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)
    assert example, "README.md has no Python example."
    (tmp_path / "example.py").write_text(example[1], encoding="utf-8")

    programs, prefix, cache = tmp_path / "programs", tmp_path / "venv", tmp_path / "cache"
    programs.mkdir()
    (programs / "git").symlink_to(shutil.which("git"))
    environment = os.environ | {"PATH": str(programs), "RECURRA_CACHE_DIR": str(cache)}
    outside = {"cwd": tmp_path, "env": environment}

    venv.create(prefix, symlinks=True)
    python, requirement = prefix / "bin" / "python", source(tmp_path / "source")
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "install", "--no-compile", requirement, **outside)
    run(python, "-I", "example.py", **outside)
    assert any(path.is_file() for path in cache.rglob("*")), "The example compiled no kernel."

    module = Path(run(python, "-I", "-c", "import recurra; print(recurra.__file__)", **outside))
    assert module.is_relative_to(prefix)
    assert module.with_name("py.typed").is_file()
    (licence,) = module.parents[1].glob("recurra-*.dist-info/licenses/LICENSE")
    assert licence.read_bytes() == (ROOT / "LICENSE").read_bytes()
