"""kill -9 during builds and updates. Each bundle's first variant builds, but miscomputes."""

import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing

from edge import Inspector
from edge.backends import cache
from edge.bundle.directory import Bundle
from edge.bundle.store import BundleStore
from edge.station.bundle_reloader import BundleReloader
from tests.support.commands import run_flawgate_edge
from tests.support.jetson import get_graph_hashes
from tests.support.tiny_bundle import create_frame, write_tiny_bundle

KILLS = int(os.environ.get("FLAWGATE_KILLS", "100"))
ATTRIBUTION = ("--user", "ann", "--why", "a test")

# Prints a line after its imports, so that no kill lands in them. Given a number, it dies at that
# step: just before it opens a file to write, or makes, renames or removes anything.
COMMAND = """
import itertools, os, sys
import edge.backends.onnxruntime, edge.backends.tensorrt.runner
from edge.cli import main

def die_at_step(event, arguments, steps=itertools.count(1)):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir"):
        if next(steps) == int(sys.argv[1]):
            os.kill(os.getpid(), 9)

sys.dont_write_bytecode = True
sys.addaudithook(die_at_step)
print(flush=True)
sys.exit(main(sys.argv[2:]))
"""


def start_command(*arguments, dies_at_step=0):
    command = [sys.executable, "-c", COMMAND, *map(str, (dies_at_step, *arguments))]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
    assert process.stdout.readline()
    return process


class Releases:
    def __init__(self, jetson, directory):
        self._jetson, self._directory, self._miscomputed, self.limits = jetson, directory, [], {}

    def create_next(self):
        limit = 60 + len(self.limits)
        bundle = write_tiny_bundle(self._directory / f"release{limit}", limit)
        self.limits[Bundle.open(bundle).sha256] = limit
        self._miscomputed += get_graph_hashes(bundle, "int8-fp16")
        self._jetson.configure(miscomputes=self._miscomputed)
        return bundle

    def load_active_bundle(self, store):
        """Return the hash of the bundle that a station would load, after checking its verdicts."""
        with closing(BundleReloader(store, Inspector)) as reloader:
            inspector = reloader.get_inspector()
            limit = self.limits[inspector.bundle.sha256]
            verdicts = [inspector.inspect(create_frame(limit + step)).verdict for step in (-2, 2)]
            assert verdicts == ["reject", "pass"] and inspector.variant != "int8-fp16"
            assert not reloader.update_failed
            return inspector.bundle.sha256


def test_store_stays_valid_after_kills_at_random_times(jetson, write_line, tmp_path):
    line, releases, rng = write_line(), Releases(jetson, tmp_path), random.Random(0)
    store, outcomes = BundleStore(tmp_path / "store"), Counter()
    process = start_command("update", line, releases.create_next(), *ATTRIBUTION)
    started_s = time.monotonic()
    assert process.communicate() and process.returncode == 0
    update_duration_s, bundle = time.monotonic() - started_s, releases.create_next()
    while outcomes["kills"] < KILLS or outcomes["switches"] < 3:
        assert outcomes["kills"] < KILLS + 100, "updates no longer get through"
        before, new = store.get_state().current, Bundle.open(bundle).sha256
        is_update = rng.random() < 0.7
        process = (
            start_command("update", line, bundle, *ATTRIBUTION)
            if is_update
            else start_command("engine", bundle)
        )
        try:
            process.wait(rng.uniform(0, update_duration_s))
        except subprocess.TimeoutExpired:  # not yet reaped, so its PID and group are not reused
            # As by a power cut, or as by the kernel, which would leave the builder running.
            (os.killpg if rng.random() < 0.8 else os.kill)(process.pid, signal.SIGKILL)
        process.communicate()
        assert process.returncode in (0, -signal.SIGKILL)
        outcomes["kills"] += bool(process.returncode)
        running = releases.load_active_bundle(store.directory)
        assert running in ((before, new) if process.returncode else (new if is_update else before,))
        if running == new or not process.returncode:
            # A station that finds what the killed builds left must also get a valid engine.
            assert Inspector(bundle).variant != "int8-fp16"
            outcomes["switches"] += running == new
            bundle = releases.create_next()
    print(dict(outcomes), len(jetson.pop_builds()), "builds")
    run_flawgate_edge("update", line, bundle, *ATTRIBUTION)
    assert not [*store.directory.rglob(".*"), *cache.get_cache_directory().glob(".*")]


def test_store_stays_valid_after_kill_at_each_disk_write(jetson, write_line, tmp_path):
    """Random moments seldom fall between two renames."""
    line, releases = write_line(), Releases(jetson, tmp_path)
    old, new = releases.create_next(), releases.create_next()
    for bundle in (old, new):
        Inspector(bundle).close()
    store = BundleStore(tmp_path / "store")
    store.update(old, Inspector, "ann", "first")
    for command in (("update", line, new), ("rollback", line)):
        before, active_hashes = shutil.copytree(store.directory, tmp_path / command[0]), []
        for step in itertools.count(1):
            shutil.rmtree(store.directory)
            shutil.copytree(before, store.directory)
            process = start_command(*command, *ATTRIBUTION, dies_at_step=step)
            process.communicate()
            active_hashes.append(releases.load_active_bundle(store.directory))
            if process.returncode != -signal.SIGKILL:
                break
        print(command[0], step - 1, "steps")
        assert (
            process.returncode == 0 and active_hashes[-2] == active_hashes[-1]
        )  # a kill after the switch, too
        assert [key for key, _ in itertools.groupby(active_hashes)] == [
            BundleStore(before).get_state().current,
            active_hashes[-1],
        ]
