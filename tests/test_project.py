"""The package as a whole: its layering, its public signatures, its wheel and its docs."""

import ast
import graphlib
import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from docs import reference
from docs.reference import public_names, signature

ROOT = Path(__file__).parent.parent
LEVELS = {
    "core": 0,
    "quant": 1,
    "attention": 1,
    "transformer": 2,
    "parallel": 3,
    "models": 3,
    "checkpoints": 4,
    "engine": 5,
    "octavo": 6,
}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", LEVELS)
def test_a_folder_imports_only_those_below_it(folder):
    package = ROOT / "octavo"
    outer = [
        path for part in (".", "paddle", "torch", "transformers") for path in (package / part).glob("*.py")
    ]
    paths = outer if folder == "octavo" else list((package / folder).rglob("*.py"))
    assert paths
    for path in paths:
        for top, inner, *_ in (f"{name}.".split(".") for name in imports(path)):
            if top == "octavo":
                target = inner if inner in LEVELS else "octavo"
                assert target == folder or LEVELS[target] < LEVELS[folder], f"{path} imports {target}"
            if top in ("cupy", "cupy_backends"):
                assert path.parent == package / "core/cuda"


def test_no_modules_import_each_other_in_a_circle():
    """An import inside a function counts as well."""
    modules = {}
    for folder in ("octavo", "quant", "attention"):
        for path in (ROOT / folder).rglob("*.py"):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            modules[name if folder == "octavo" else f"octavo.{name}"] = path
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports(path)}
        for module, path in modules.items()
    }
    assert "octavo.quant.weight" in graph["octavo.quant.linear"]
    graphlib.TopologicalSorter(graph).prepare()  # its error names the circle


@pytest.mark.process
def test_a_checkout_imports_without_being_installed():
    code = "import octavo.quant.cuda, octavo.attention.cuda as found; print(found.__file__)"
    # With -S, Python reads none of the .pth files through which an editable install is found.
    libraries = [path for path in sys.path if path.endswith("-packages")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(libraries)}
    where = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=ROOT, env=environment, text=True)
    assert Path(where.strip()).samefile(ROOT / "attention/cuda/__init__.py")


def signatures():
    for name, value in public_names():
        if not callable(value):
            yield name
        elif (called := signature(name, value)) is not None:
            yield name + str(called)


def test_every_public_name_has_a_docstring():
    def documented(value):
        if inspect.isclass(value):  # a dataclass without one is given its signature
            return value.__doc__ and not value.__doc__.startswith(f"{value.__name__}(")
        is_field = not (callable(value) or isinstance(value, property))  # which its class describes
        return is_field or value.__doc__

    assert [name for name, value in public_names() if not documented(value)] == []


def test_the_public_signatures_are_pinned():
    assert list(signatures()) == (ROOT / "tests/data/api.txt").read_text().splitlines()


def test_the_api_reference_is_current():
    assert (ROOT / "docs/api.md").read_text() == reference.page(), "run `make api`"


@pytest.mark.model
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}


@pytest.mark.model
@pytest.mark.process
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_is_whole_and_generates(tmp_path, source):
    def run(*command, cwd=tmp_path, **options):
        return subprocess.run(
            command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True, **options
        ).stdout

    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    clone, site = tmp_path / "clone", tmp_path / "site"
    # The links are left out, as on a system without them: a build must not need them.
    tracked = [
        name for name in run("git", "ls-files", cwd=ROOT).splitlines() if not (ROOT / name).is_symlink()
    ]
    for name in tracked:  # the working tree's versions, without build leftovers
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, clone / name)
    pip = sys.executable, "-m", "pip", "--quiet"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, clone)  # an sdist, and a wheel from that
        (requirement,) = tmp_path.glob("*.whl")
        packaged = {name for name in zipfile.ZipFile(requirement).namelist() if ".dist-info/" not in name}
        sources = (name for name in tracked if name.partition("/")[0] in LEVELS)
        assert packaged == {f"octavo/{name.removeprefix('octavo/')}" for name in sources}
    else:
        for command in (
            "init -q",
            "add .",
            "-c user.name=test -c user.email=test@example.com commit -qm test",
        ):
            run("git", *command.split(), cwd=clone)
        requirement = f"git+{clone.as_uri()}"
    # A user gets the newest dependencies, which the test tools' own pins keep out of this environment.
    run(*pip, "install", *["--no-deps"] * (source == "git"), "--target", site, requirement)
    environment = {**os.environ, "PYTHONPATH": str(site)}
    where = run(sys.executable, "-c", "import octavo.quant as q; print(q.__file__)", env=environment)
    assert where.startswith(str(site))
    (line,) = re.findall(r"^octavo (generate .*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert "Paris" in run(site / "bin/octavo", *shlex.split(line), env=environment)


@pytest.mark.process
def test_make_gpu_fails_at_once_without_a_gpu():
    command = ["make", "gpu", f"PYTHON={sys.executable}"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode
    assert "CUDA needs an NVIDIA GPU" in done.stderr
    assert "pytest" not in done.stdout
