"""Installs the fake GPU in this process and in its child processes."""

import importlib
import json
import os
import sys

from edge import backends
from edge.bundle.directory import Bundle
from edge.inference import variant_selection
from tests.support import fake_gpu
from tests.support.commands import ROOT


class FakeJetson:
    def __init__(self, monkeypatch, directory, integrated=True):
        from edge.backends.tensorrt import cuda
        from tests.support.fake_cuda import FakeCuda

        self.cuda, self.trt = FakeCuda(integrated), fake_gpu.create_tensorrt_module()
        self._settings, self._path = {}, directory / "gpu.json"
        self.configure()
        site = (ROOT / "tests/support/fake_jetson", ROOT)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, site)))
        monkeypatch.setenv("FAKE_GPU", str(self._path))
        monkeypatch.setenv("XDG_CACHE_HOME", str(directory / "cache"))
        monkeypatch.setattr(backends.platform, "release", lambda: "5.15.148-tegra")
        monkeypatch.setattr(variant_selection, "BENCHMARK_DURATION_S", 0.02)
        monkeypatch.setattr(cuda, "runtime", self.cuda)
        monkeypatch.setattr(fake_gpu, "cuda", self.cuda)
        monkeypatch.setitem(sys.modules, "tensorrt", self.trt)
        # Registered with monkeypatch first, so that the backend is unloaded after the test.
        monkeypatch.setitem(sys.modules, "edge.backends.tensorrt.runner", None)
        del sys.modules["edge.backends.tensorrt.runner"]
        importlib.import_module("edge.backends.tensorrt.runner")

    def configure(self, **settings):
        self._settings |= settings
        self._path.write_text(json.dumps(self._settings))

    def pop_builds(self):
        """Return the builds since the last call."""
        log = fake_gpu.get_build_log_path()
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return list(map(json.loads, lines))


def get_graph_hashes(bundle, *variants):
    """Return the hashes of the variants' graphs, by which the fake identifies them."""
    manifest = Bundle.open(bundle).manifest
    return [manifest.sha256[graph.path] for graph in manifest.graphs if graph.variant in variants]
