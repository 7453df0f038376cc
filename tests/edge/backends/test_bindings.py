"""The runtime's calls, and the fakes' names, against TensorRT's and CUDA's real bindings."""

import ast
import enum
import json
import os
import platform
import re
from contextlib import suppress
from operator import attrgetter

import pytest
from cuda.bindings import runtime as real_cuda

from edge import CheckError, Inspector
from edge.backends import has_gpu
from edge.backends.tensorrt import cuda
from edge.backends.tensorrt.engine import EngineBuilder
from edge.bundle.directory import Bundle
from edge.diagnostics.engine_report import build_engines
from tests.support import fake_gpu
from tests.support.commands import ROOT, find_environment, require_programs, run_command

pytestmark = require_programs("gcc")

# Those of JetPack 6, 7.2 and 7.2.2, or the nearest on PyPI.
RELEASES = ("10.3.0", "10.16.1.11", "11.4.0.106")
# The bindings link to libraries of several gigabytes, but call none of these while they load.
FACTORIES = (
    "createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL "
    "createNvOnnxParserRefitter_INTERNAL createNvOnnxParser_INTERNAL getBuilderPluginRegistry "
    "getNvOnnxParserVersion getPluginRegistry initLibNvInferPlugins"
)
ANNOTATIONS = {  # that take or give a value of each type
    "int": {"int", "SupportsInt"},
    "bytes": {"buffer", "Buffer"},
    "NoneType": {"None", "IHostMemory", "ICudaEngine"},  # the last two, when they fail
    "Logger": {"ILogger"},
    "ParserError": {"ParserError", "IParserError"},
}


@pytest.fixture(scope="module", params=RELEASES)
def bindings(request, tmp_path_factory):
    if platform.machine() != "x86_64":
        pytest.skip("TensorRT's bindings on PyPI need x86")
    python = find_environment("jetpack-6") / "python"  # 10.3 has no build for the host's Python
    site, release = tmp_path_factory.mktemp("bindings"), request.param
    wheel = f"tensorrt-cu12-bindings=={release}"
    run_command(python, "-m", "pip", "install", "--no-deps", "--target", site, wheel)
    source = "".join(f"void {name}(void) {{ __builtin_trap(); }}" for name in FACTORIES.split())
    for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        library = site / f"lib{name}.so.{release.split('.')[0]}"
        run_command("gcc", "-shared", "-x", "c", "-", "-o", library, input=source)
    environment = {**os.environ, "PYTHONPATH": str(site), "LD_LIBRARY_PATH": str(site)}
    script = ROOT / "tests/support/describe_bindings.py"
    description = json.loads(run_command(python, script, env=environment).stdout)
    assert description["version"] == release
    return description["classes"]


@pytest.fixture
def exercised(jetson, tiny_bundle):
    """The fakes, after the runtime has made each of its calls."""
    fake_gpu.calls.clear()
    with pytest.raises(CheckError, match="not a graph"):
        EngineBuilder(jetson.trt, b"")
    EngineBuilder(jetson.trt, b"graph").build_plan_and_timings(b"")
    build_engines(Bundle.open(tiny_bundle), "fp32")
    jetson.cuda.integrated = False
    jetson.configure(capturable=False)
    Inspector(tiny_bundle, precision="fp32").close()
    cuda.get_driver_version()
    return jetson


def matches_annotation(kind, annotation):
    names = {re.split(r"[.:]", option.strip())[-1] for option in annotation.split("|")}
    return bool(names & ANNOTATIONS.get(kind, {kind}))


def accepts_call(overload, kinds, keywords, result):
    parameters = re.findall(r"(\w+): ([^,=]+)(=)?", re.sub("<.*?>", "", overload[0]))[1:]
    argument_types = dict(zip((name for name, _, _ in parameters), kinds, strict=False)) | dict(
        keywords
    )
    checks = [
        matches_annotation(argument_types[name], annotation) if name in argument_types else default
        for name, annotation, default in parameters
    ]
    all_used = sum(name in argument_types for name, _, _ in parameters) == len(kinds) + len(
        keywords
    )
    return all(checks) and all_used and matches_annotation(result, overload[1])


def test_tensorrt_calls_match_real_signatures(bindings, exercised):
    for owner, method, *call in fake_gpu.calls:
        overloads = bindings[owner][method]["overloads"]
        assert any(accepts_call(overload, *call) for overload in overloads), (
            method,
            call,
            overloads,
        )


def test_signature_check_rejects_wrong_calls(bindings):
    (overload,) = bindings["IBuilderConfig"]["set_timing_cache"]["overloads"]
    assert accepts_call(overload, ["ITimingCache"], [("ignore_mismatch", "bool")], "bool")
    for call in (
        (["ITimingCache"], [], "bool"),
        (["bytes", "bool"], [], "bool"),
        (["ITimingCache", "bool", "bool"], [], "bool"),
        (["ITimingCache"], [("ignore", "bool")], "bool"),
        (["ITimingCache", "bool"], [], "int"),
    ):
        assert not accepts_call(overload, *call)


def list_public_names(kind):
    names = kind.__members__ if issubclass(kind, enum.Enum) else vars(kind)
    return [name for name in names if not name.startswith("_")]


def test_fake_tensorrt_has_only_real_names(bindings):
    for class_name, kind in fake_gpu.CLASSES.items():
        assert set(list_public_names(kind)) <= bindings[class_name].keys(), class_name
    assert bindings["IBuilderConfig"]["profiling_verbosity"]["settable"]


def test_signature_checks_cover_every_call_in_source(exercised):
    """Otherwise a call on an untested path would escape the signature checks."""
    called = {method for _, method, *_ in fake_gpu.calls}
    methods = {
        name
        for kind in fake_gpu.Logged.__subclasses__()
        for name in list_public_names(kind)
        if callable(getattr(kind, name))
    }
    assert methods <= called
    modules = {"trt": exercised.trt, "tensorrt": exercised.trt, "runtime": real_cuda}
    for path in (ROOT / "edge").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            chain = ast.unparse(node).split(".") if isinstance(node, ast.Attribute) else [""]
            is_cuda = chain[0] == "runtime"
            if chain[0] in modules and (not is_cuda or path.name == "cuda.py"):
                member = attrgetter(".".join(chain[1:]))(modules[chain[0]])
                if is_cuda and callable(member) and not isinstance(member, type):
                    assert chain[1] in exercised.cuda.examples


@pytest.mark.skipif(has_gpu(), reason="a real GPU would be given the fake's addresses")
def test_cuda_bindings_accept_each_calls_arguments(exercised):
    """They convert the arguments before they look for a driver."""
    for name, (arguments, response) in exercised.cuda.examples.items():
        with suppress(RuntimeError):  # the older bindings' way to say that there is no driver
            assert len(getattr(real_cuda, name)(*arguments)) == len(response), name
    with pytest.raises((TypeError, AttributeError)):
        real_cuda.cudaMalloc("8")
