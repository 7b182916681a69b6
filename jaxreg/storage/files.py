"""`save` and `load`: one zip file, with a JSON manifest and a .npy member for each array."""

import json
import math
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxreg.batch import Batch
from jaxreg.design.memory import amount, free_memory
from jaxreg.model.families import AnyFamily, Family
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import warn
from jaxreg.storage.records import RESULTS, VERSION
from jaxreg.storage.shapes import check
from jaxreg.storage.values import ResultDecoder, ResultEncoder, fingerprint

MANIFEST = "jaxreg.json"
ZIP_MAGIC = b"PK\x03\x04"
RESULT_TYPES = tuple(record.cls for record in RESULTS.values())
# What zipfile, json, NumPy and the constructors raise for bytes that are not what they should be.
DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
    *(ValueError, TypeError, LookupError, ArithmeticError, AttributeError),
)


def save(result: Any, path: str | os.PathLike[str]) -> None:
    """Write any result to one file, which every later version of jaxreg can load.

    The file is NumPy's .npz with a JSON manifest, and holds no pickle. `path` is used as it is
    given. A file that is already there is replaced only once the new one is complete.

    >>> import pathlib, tempfile, jaxreg
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "model.npz")
    ...     jaxreg.save(jaxreg.fit([[0], [1], [2], [3]], [1, 3, 2, 6], lam=2), path)
    ...     jaxreg.load(path).predict([[4]]).round(6)
    array([5.5])
    """
    if type(result) not in RESULT_TYPES:
        raise TypeError(
            f"save(result, path) takes a {', '.join(cls.__name__ for cls in RESULT_TYPES)} as "
            f"result, not a {type(result).__name__}."
            + " The result comes first: swap the arguments." * (type(path) in RESULT_TYPES)
            + " Save the estimator's result_, or pickle it." * hasattr(result, "get_params")
        )
    encoder = ResultEncoder("save")
    manifest = {"format": "jaxreg", "version": VERSION, "result": encoder.encode(result)}
    with _replacing(_as_path(path)) as file, zipfile.ZipFile(file, "w") as archive:
        # A ZipInfo has a fixed date, so equal results give equal bytes.
        archive.writestr(zipfile.ZipInfo(MANIFEST), json.dumps(manifest), zipfile.ZIP_DEFLATED)
        for name, array in encoder.members():
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def load(path: str | os.PathLike[str], family: AnyFamily | None = None) -> Any:
    """Read a result that `save` wrote. No code in the file is run.

    Args:
        family: The `Family` of your own, if the result was fitted with one: it is never stored.

    Raises:
        ValueError: If the file is truncated, damaged, not jaxreg's, or from a newer version.
    """
    path = _as_path(path)
    if not isinstance(family, AnyFamily | None):
        raise TypeError(f"family must be the jaxreg.Family that was fitted, not {family!r}.")
    fingerprints = []

    def given(saved: list[float]) -> Any:
        fingerprints.append(saved)
        return family

    with path.open("rb") as file:
        archive, tree, version = _open(file, path)
        with _intact(path):
            result = ResultDecoder(cache(partial(_read, archive)), given, version).decode(tree)
    if fingerprints:
        _check_family(family, fingerprints[0], path)
    with _intact(path):
        check(result)
    first = result[0] if isinstance(result, Batch) else result
    setup = getattr(getattr(first, "fit", first), "_setup", None)
    if not fingerprints and family is not None and setup is not None and family != setup.family:
        raise ValueError(
            f"{path} was fitted with family={setup.family!r}, which it remembers. Leave family out."
        )
    return result


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a pathlib.Path, not a {type(path).__name__}.")
    return Path(path).expanduser()


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` if all goes well and vanishes otherwise."""
    target = path.resolve()  # A link keeps pointing to the file.
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: there is no folder {target.parent}.")
    if existed := target.exists():
        if not target.is_file():
            raise ValueError(f"path must name a file, but {path} is a folder or a device.")
        target.open("ab").close()  # Renaming alone would replace a read-only file.
    partial_file = target.with_name(f".jaxreg-{uuid.uuid4().hex}.partial")
    try:
        with partial_file.open("xb") as file:
            if existed:
                shutil.copymode(target, partial_file)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_file.replace(target)
    finally:
        partial_file.unlink(missing_ok=True)


@contextmanager
def _intact(path: Path) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        raise ValueError(
            f"{path} is truncated or damaged ({type(error).__name__}: {error}). "
            "Copy or save it again."
        ) from error


def _open(file: BinaryIO, path: Path) -> tuple[zipfile.ZipFile, Any, int]:
    """The archive, its result's JSON and its version, if it is ours, whole and not too new."""
    foreign = ValueError(f"{path} is not a jaxreg file. load reads only what jaxreg.save wrote.")
    start = file.read(len(ZIP_MAGIC))
    if not start:
        raise ValueError(f"{path} is empty: it is truncated, or not a jaxreg file.")
    if not ZIP_MAGIC.startswith(start):
        raise foreign
    with _intact(path):
        archive = zipfile.ZipFile(file)
    if MANIFEST not in archive.namelist():
        raise foreign
    with _intact(path):
        manifest = json.loads(archive.read(MANIFEST))
    if not isinstance(manifest, dict) or manifest.get("format") != "jaxreg":
        raise foreign
    version = manifest.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"{path} was saved by a newer jaxreg, in format version {version}. This one reads "
            f"versions up to {VERSION}. Upgrade jaxreg."
        )
    with _intact(path):
        if version not in range(1, VERSION + 1):
            raise ValueError(f"its format version is {version!r}")
        if name := archive.testzip():
            raise ValueError(f"{name} fails its checksum")
        return archive, manifest["result"], int(manifest["version"])


def _read(archive: zipfile.ZipFile, name: str) -> Host:
    with archive.open(name) as member:
        # NumPy takes the memory that the header asks for before it reads.
        version = np.lib.format.read_magic(member)
        header = getattr(np.lib.format, f"read_array_header_{min(version[0], 2)}_0")
        shape, _, dtype = header(member)
        if (size := math.prod(shape) * dtype.itemsize) > archive.getinfo(name).file_size:
            raise ValueError(f"{name} is too short for its shape, {shape}")
        if size > 1e7 and size > free_memory():
            raise MemoryError(f"{name} would take {amount(size)}, which is more than is free.")
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)


def _check_family(family: Any, saved: Any, path: Path) -> None:
    if not isinstance(family, Family):
        raise ValueError(
            f"{path} was fitted with a Family of your own, which is never stored. Pass it again: "
            "load(path, family=...)."
        )
    own = fingerprint(family)
    with _intact(path):
        same = np.allclose(own, saved, rtol=1e-4, equal_nan=True)
    if not same:
        warn(
            f"family has another loss or mean than the one that {path} was fitted with, so "
            "predictions and scores may be wrong. Pass the same Family."
        )
