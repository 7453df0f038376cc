"""Tests the installed package, its imports, its demo and its getting-started guide."""

import ast
import os
import pkgutil
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.commands import (
    BIN,
    DEMO_MODEL,
    ROOT,
    find_environment,
    require_programs,
    run_command,
)

TOOLCHAIN = {"onnx", "onnx_graphsurgeon", "polygraphy", "yaml"}
TRAINING = {"torch", "timm", "ultralytics"}
# import-linter checks the imports between the project's own packages.
FORBIDDEN = {
    "edge": TOOLCHAIN | TRAINING | {"pycuda"},
    "calib": TRAINING | {"onnx", "onnx_graphsurgeon"},
    "export": TRAINING | {"zoo"},  # the layers allow `zoo`, but only a command may load it
}


@pytest.mark.parametrize("package", FORBIDDEN)
def test_package_imports_no_forbidden_library(package):
    imported = set()
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", alias.name) for alias in node.names]
                roots = {name.split(".")[0] for name in names}
                is_lazy = path.is_relative_to(ROOT / "export/cli") and node.col_offset > 0
                imported |= roots - {"zoo"} if is_lazy else roots
    assert "edge" in imported and not imported & FORBIDDEN[package]


def get_loaded_modules(code):
    script = f"{code}; import sys; print(*sys.modules)"
    return set(run_command(sys.executable, "-c", script).stdout.split())


def test_runtime_import_loads_no_toolchain_or_backend():
    backends = {"onnxruntime", "openvino", "tensorrt", "cuda"}
    assert not get_loaded_modules("import edge, edge.cli") & (TOOLCHAIN | TRAINING | backends)


def test_every_module_of_the_runtime_imports():
    """Covers the modules that the quick tests on Python 3.10 do not import."""
    names = {module.name for module in pkgutil.walk_packages([f"{ROOT}/edge"], "edge.")}
    names -= {"edge.backends.tensorrt.runner"}  # needs a GPU's libraries
    assert "edge.bundle.store" in names <= get_loaded_modules(f"import {', '.join(names)}")


@pytest.mark.parametrize(
    ("program", "command", "hint"),
    [("flawgate", "inspect", "use flawgate-edge"), ("flawgate-edge", "build", "use flawgate on")],
)
def test_cli_with_other_programs_subcommand_names_that_program(program, command, hint):
    assert hint in run_command(BIN / program, command, status=2).stderr


def test_openvino_backend_loads_without_telemetry(bundle):
    loaded = get_loaded_modules(f"import edge; edge.Inspector({str(bundle)!r}, 'openvino')")
    assert "openvino" in loaded and not loaded & (TOOLCHAIN | {"openvino_telemetry"})


def test_wheel_builds_and_inspects_outside_checkout(tablets, tmp_path):
    site = tmp_path / "site"
    run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    run_command(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel)
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    located = run_command(sys.executable, "-c", "import edge; print(edge.__file__)", **options)
    assert located.stdout.startswith(str(site))
    model = shutil.copy(DEMO_MODEL, tmp_path)
    run_command(site / "bin/flawgate", "build", model, "--data", tablets, "-o", "bundle", **options)
    process = run_command(
        site / "bin/flawgate-edge", "inspect", "bundle", tablets / "images/test", **options
    )
    assert "12 pass" in process.stdout


@pytest.mark.parametrize(
    ("environment", "versions", "backend"),
    [("jetpack-6", r"3\.10\.\d+ 1\.26", "onnxruntime"), ("latest-python", r"3\.15\.", "openvino")],
)
def test_runtime_inspects_on_other_interpreters(
    environment, versions, backend, bundle, tablets, tmp_path
):
    scripts = find_environment(environment)
    code = "import numpy, platform; print(platform.python_version(), numpy.__version__)"
    assert re.match(versions, run_command(scripts / "python", "-c", code).stdout)
    arguments = (bundle, tablets / "images/test", "--backend", backend, "--save", tmp_path)
    assert "12 pass" in run_command(scripts / "flawgate-edge", "inspect", *arguments).stdout


def test_toolchain_on_python_3_10_names_the_required_version():
    process = run_command(find_environment("jetpack-6") / "flawgate", "--help", status=2)
    assert "needs Python 3.14, got 3.10" in process.stderr


def test_demo_passes_all_checks(tmp_path):
    output = run_command(BIN / "python", ROOT / "examples/demo.py", tmp_path).stdout
    assert output.count("\nok ") == 5 and "1000 triggers" in output
    assert list((tmp_path / "annotated").glob("*.png"))
    assert DEMO_MODEL.stat().st_size <= 5_000_000


def test_docs_links_resolve():
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name}: {target}#{anchor}"


def test_getting_started_commands_run_as_documented(bundle, tablets, tmp_path):
    page = (ROOT / "docs/getting-started.md").read_text()
    (tmp_path / "line.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    shutil.copytree(bundle, tmp_path / "build/bundle")
    shutil.copytree(tablets / "images/test", tmp_path / "images")
    inspect, plc, run, _ = (
        [BIN / "flawgate-edge", *words.split()]
        for words in re.findall(r"^flawgate-edge ([^&\n]*)", page, re.MULTILINE)
    )
    assert "12 pass" in run_command(*inspect, cwd=tmp_path).stdout
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(plc, **options) as plc_process,
        subprocess.Popen(run, **options) as runtime,
    ):
        try:
            counts = plc_process.communicate()[0]
        finally:
            runtime.terminate()
        assert "parts: 100" in counts and "pass: 0" not in counts and "faults: []" in counts
        assert "triggers = " in runtime.communicate()[0]
    run_command(BIN / "flawgate-edge", "records", "verify", "line.toml", cwd=tmp_path)


@require_programs("make")
def test_make_replaces_incomplete_venv(tmp_path):
    """Covers an interrupted install, and an earlier release's venv on another Python."""
    run_command(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    run_command("make", tmp_path / ".created", f"VENV={tmp_path}", cwd=ROOT)
    assert "(python 3.14)" in run_command(tmp_path / "bin/pip", "--version").stdout
