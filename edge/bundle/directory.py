"""Reads and writes a bundle: the directory that is copied from the host to the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from edge.bundle.manifest import (
    FORMAT_VERSION,
    GoldenImage,
    Manifest,
    Stage,
    Variant,
    decode_manifest,
)
from edge.bundle.store_state import resolve_active_bundle
from edge.core.array_types import Image
from edge.core.errors import InputError, prefix_errors_with_path
from edge.io.atomic import stage_directory, write_durably
from edge.io.hashing import compute_sha256
from edge.io.images import decode_image

MANIFEST = "manifest.json"
# A flipped digit in a threshold is still valid JSON, so the manifest has a hash of its own.
MANIFEST_HASH = "manifest.sha256"


class _FileHashes(msgspec.Struct):
    sha256: dict[str, str]


@dataclass(frozen=True)
class Bundle:
    """A bundle directory whose files matched their hashes when it was opened."""

    directory: Path
    manifest: Manifest
    sha256: str  # the manifest's hash, which covers every other file

    @classmethod
    def open(cls, directory: Path) -> "Bundle":
        """Verify every file, even those that this device will not use, or raise InputError.

        If `directory` is an update store, this opens its active bundle.
        """
        directory = resolve_active_bundle(directory)
        if not directory.exists():
            raise InputError(
                f"{directory}: no such bundle; check the path, or run `flawgate build`"
            )
        if not (directory / MANIFEST).is_file():
            raise InputError(f"{directory}: has no {MANIFEST}; give the output of `flawgate build`")
        content = (directory / MANIFEST).read_bytes()
        try:
            with prefix_errors_with_path(directory):
                bundle = cls(directory, decode_manifest(content), compute_sha256(content))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise _create_damage_error(directory / MANIFEST, str(error)) from error
        if _read_required_file(directory / MANIFEST_HASH).split()[:1] != [bundle.sha256.encode()]:
            raise _create_damage_error(directory / MANIFEST, f"does not match {MANIFEST_HASH}")
        for name in bundle.manifest.sha256:
            bundle.read(name)
        return bundle

    def read(self, name: str) -> bytes:
        """Return the content of file `name`, verified again, or raise InputError."""
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise _create_damage_error(
                self.directory / MANIFEST, f"lists {name}, which is outside the bundle"
            )
        content = _read_required_file(self.directory / name)
        if compute_sha256(content) != self.manifest.sha256.get(name):
            raise _create_damage_error(self.directory / name, "does not match its hash")
        return content

    def read_stages(self, variant: Variant, batch_size: int) -> dict[Stage, bytes]:
        """Return the ONNX graph of each stage of `variant` at `batch_size`."""
        return {
            graph.stage: self.read(graph.path)
            for graph in self.manifest.graphs
            if (graph.variant, graph.batch_size) == (variant, batch_size)
        }

    def read_golden_image(self, golden: GoldenImage) -> Image:
        return decode_image(self.read(golden.path), self.directory / golden.path)

    def copy_to(self, directory: Path) -> None:
        """Copy the bundle atomically and byte for byte, so that it keeps its hash."""
        content = _read_required_file(self.directory / MANIFEST)
        if compute_sha256(content) != self.sha256:
            raise _create_damage_error(self.directory / MANIFEST, "changed while it was read")
        _write_files(directory, content, {name: self.read(name) for name in self.manifest.sha256})


def check_destination(directory: Path) -> None:
    """Raise InputError if writing a bundle to `directory` would delete any other file."""
    if not directory.exists():
        return
    try:
        listed = msgspec.json.decode((directory / MANIFEST).read_bytes(), type=_FileHashes).sha256
        known = {directory / name for name in (*listed, MANIFEST, MANIFEST_HASH)}
    except (OSError, ValueError):
        known = set()
    files = (path for path in directory.rglob("*") if not path.is_dir())
    foreign = next((path for path in files if path not in known), None)
    if foreign or not directory.is_dir():
        raise InputError(
            f"{foreign or directory}: is not part of a bundle, and would be lost; "
            "move it or choose another output directory"
        )


def write_bundle(directory: Path, manifest: Manifest, files: Mapping[str, bytes]) -> None:
    """Write a bundle atomically, in the current format, with the hashes of `files`."""
    check_destination(directory)
    hashes = {name: compute_sha256(content) for name, content in files.items()}
    manifest = msgspec.structs.replace(manifest, format_version=FORMAT_VERSION, sha256=hashes)
    _write_files(directory, msgspec.json.format(msgspec.json.encode(manifest)), files)


def _write_files(directory: Path, manifest: bytes, files: Mapping[str, bytes]) -> None:
    hash_line = f"{compute_sha256(manifest)}  {MANIFEST}\n".encode()
    with stage_directory(directory, replace=True) as staging:
        for name, content in {**files, MANIFEST: manifest, MANIFEST_HASH: hash_line}.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            write_durably(staging / name, content)


def _read_required_file(path: Path) -> bytes:
    if not path.is_file():
        raise _create_damage_error(path, "is missing")
    return path.read_bytes()


def _create_damage_error(path: Path, cause: str) -> InputError:
    return InputError(f"{path}: {cause}; the bundle is damaged, so copy or build it again")
