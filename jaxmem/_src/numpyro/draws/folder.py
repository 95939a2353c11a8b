"""A folder of draws: one .npy file a site, and a list of them. docs/api.md has the format."""

import contextlib
import dataclasses
import itertools
import json
import logging
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmem._src.compat import PyTree
from jaxmem._src.errors import JaxmemError, UsageError
from jaxmem._src.sizes import format_size

VERSION = 1
_LIST = "draws.json"
_LONGEST_NAME = 60

logger = logging.getLogger("jaxmem")


def path_of(folder: Any) -> Path:
    """Returns the folder's absolute path, since the script may change directory before sampling."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise UsageError(
            f'A folder of draws is given by its path, such as "draws", not {folder!r}.'
        )
    return Path(folder).expanduser().absolute()


def free_bytes(folder: Path) -> int:
    """Returns the free bytes of the disk that the folder is on, or would be on once it is made."""
    return shutil.disk_usage(next(filter(Path.exists, [folder, *folder.parents]))).free


def begin_run(folder: Path) -> Path:
    """Makes and returns a new, empty folder for a run, inside `folder`.

    It is made before anything else can fail, since it is what tells `load_draws` that the run
    before is no longer the last.
    """
    try:
        if (folder / _LIST).exists():
            raise UsageError(
                f"{folder} holds the draws of one run. Each run makes a folder of its own, so give "
                f"shrink the folder around it: {folder.parent}."
            )
        folder.mkdir(parents=True, exist_ok=True)
        run = _new_run_in(folder)
    except OSError as error:
        raise JaxmemError(f"The draws cannot go to {folder}: {error.strerror}.") from error
    _sync_folder(folder)
    return run


def is_empty(run: Path) -> bool:
    return run.is_dir() and not any(run.iterdir())


def is_last(run: Path) -> bool:
    return _last_run_in(run.parent) == run


def check_room(run: Path, nbytes: int) -> None:
    """Raises JaxmemError if the disk has no room for the draws, so that no warm-up is wasted."""
    if (free := free_bytes(run)) < nbytes:
        raise JaxmemError(
            f"The draws need {format_size(nbytes)}, and the disk of {run.parent} has only "
            f"{format_size(free)} free. Free some, or choose a folder on another disk."
        )


class Writer:
    """The files of one run, in the folder that `begin_run` has made.

    Args:
      shapes: the shapes of all the draws, by field. Each starts with (chains, draws).
    """

    def __init__(self, folder: Path, shapes: dict[str, PyTree], sample_field: str) -> None:
        self.folder = folder
        leaves = jax.tree.leaves_with_path(shapes)
        chains, planned = leaves[0][1].shape[:2]
        self._list: dict[str, Any] = {
            "version": VERSION,
            "chains": chains,
            "planned": planned,
            "finished": 0,
            "sample_field": sample_field,
            "arrays": [_entry(index, *each) for index, each in enumerate(leaves)],
        }
        self._offsets = [
            np.lib.format.open_memmap(self.folder / entry["file"], "w+", x.dtype, x.shape).offset
            for entry, (_, x) in zip(self._list["arrays"], leaves, strict=True)
        ]
        self.commit(0)

    def write(self, chain: int, start: int, stretch: Sequence[np.ndarray]) -> None:
        # We write to the file and not through a memory map, where a full disk kills the process.
        row = chain * self._list["planned"] + start
        for entry, offset, rows in zip(self._list["arrays"], self._offsets, stretch, strict=True):
            with open(self.folder / entry["file"], "r+b") as file:
                file.seek(offset + row * rows[0].nbytes)
                file.write(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)

    def commit(self, finished: int) -> None:
        """Records in draws.json that each chain has `finished` draws.

        The draws are flushed to the disk first, and draws.json is then replaced atomically.
        """
        draft = self.folder / f"{_LIST}.new"
        draft.write_text(json.dumps(self._list | {"finished": finished}, indent=1), "utf-8")
        for name in *(entry["file"] for entry in self._list["arrays"]), draft.name:
            with open(self.folder / name, "r+b") as file:
                os.fsync(file.fileno())
        draft.replace(self.folder / _LIST)
        _sync_folder(self.folder)

    def arrays(self) -> list[np.ndarray]:
        return [_open(self.folder, entry) for entry in self._list["arrays"]]


def _sync_folder(folder: Path) -> None:
    """Flushes the folder's entries to the disk, where the system can.

    Windows and some network file systems cannot.
    """
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _runs_in(folder: Path) -> dict[int, Path]:
    runs = (re.fullmatch(r"run-([0-9]+)", path.name) for path in folder.glob("run-*"))
    return {int(run[1]): folder / run[0] for run in runs if run}


def _last_run_in(folder: Path) -> Path | None:
    runs = {number: run for number, run in _runs_in(folder).items() if run.is_dir()}
    return runs[max(runs)] if runs else None


def _new_run_in(folder: Path) -> Path:
    for number in itertools.count(max(_runs_in(folder), default=0) + 1):
        try:
            (run := folder / f"run-{number}").mkdir()
            break
        except FileExistsError:  # another process has just made it
            continue
    return run


def _entry(index: int, path: Sequence[Any], shape: jax.ShapeDtypeStruct) -> dict[str, Any]:
    field = path[0].key
    name = jax.tree_util.keystr(tuple(path[1:]), simple=True, separator="/") if path[1:] else None
    # The index keeps the files apart. The rest is only for a person who lists the folder.
    hint = re.sub(r"[^A-Za-z0-9_-]", "_", name or field)[:_LONGEST_NAME]
    return {"field": field, "name": name, "file": f"{index}-{hint}.npy", "dtype": shape.dtype.name}


def _open(run: Path, entry: dict[str, Any]) -> np.ndarray:
    # A .npy file has no name for a type such as bfloat16.
    return np.load(run / entry["file"], mmap_mode="r").view(jnp.dtype(entry["dtype"]))


def in_one_chain(draws: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), draws)


@dataclasses.dataclass(frozen=True)
class StoredDraws:
    """The finished draws of one run, memory-mapped.

    Attributes:
      folder: the folder of this run.
      finished: how many draws each chain has.
      planned: how many it would have if the run had ended.
    """

    folder: Path
    finished: int
    planned: int
    _samples: Any = dataclasses.field(repr=False)
    _extra_fields: dict[str, Any] = dataclasses.field(repr=False)

    def get_samples(self, group_by_chain: bool = False) -> Any:
        return self._samples if group_by_chain else in_one_chain(self._samples)

    def get_extra_fields(self, group_by_chain: bool = False) -> dict[str, Any]:
        return self._extra_fields if group_by_chain else in_one_chain(self._extra_fields)


def load_draws(folder: str | os.PathLike[str]) -> StoredDraws:
    """Open what `shrink(mcmc, draws=folder)` has stored, also if the run was killed.

        draws = jaxmem.numpyro.load_draws("draws").get_samples()

    Args:
      folder: the one that `shrink` was given, for its last run, or that of a run inside it.

    Returns:
      An object with `get_samples` and `get_extra_fields`, as an MCMC has, whose arrays are
      memory-mapped. Its `finished` and `planned` count the draws of each chain.

    Raises:
      JaxmemError: if the folder or its last run holds no draws, or if they are damaged.
    """
    run = _run_at(path_of(folder))
    try:
        stored = _read(run)
    except JaxmemError:
        raise
    except (OSError, ValueError, KeyError, TypeError, EOFError) as error:
        raise JaxmemError(f"The draws in {run} are damaged: {error!r}") from error
    if stored.finished < stored.planned:
        logger.warning("jaxmem: %s", describe_unfinished(stored.finished, stored.planned, run))
    return stored


def _run_at(given: Path) -> Path:
    run = given
    while not (run / _LIST).is_file():
        if (last := _last_run_in(run)) is not None:
            run = last
        elif run == given:
            raise UsageError(f"{run} holds no draws: no {_LIST} is in it, or in a run-N inside it.")
        else:
            earlier = [
                each for _, each in sorted(_runs_in(given).items()) if (each / _LIST).is_file()
            ]
            hint = f" To open the run before it, name that: {earlier[-1]}." if earlier else ""
            raise JaxmemError(
                f"The last run, {run}, has no draws. It has failed, or has not yet begun to "
                f"sample.{hint}"
            )
    return run


def _read(run: Path) -> StoredDraws:
    listed = json.loads((run / _LIST).read_bytes())
    if listed["version"] > VERSION:
        raise UsageError(f"{run} has version {listed['version']}. Upgrade jaxmem to read it.")
    fields: dict[str, Any] = {}
    for entry in listed["arrays"]:
        array = _open(run, entry)[:, : listed["finished"]]
        if entry["name"] is None:
            fields[entry["field"]] = array
        else:
            fields.setdefault(entry["field"], {})[entry["name"]] = array
    samples = fields.pop(listed["sample_field"], {})
    return StoredDraws(run, listed["finished"], listed["planned"], samples, fields)


def describe_unfinished(finished: int, planned: int, run: Path | None) -> str:
    place = f", in {run}" if run else ""
    return f"{finished:,} of the {planned:,} draws of each chain are finished{place}."
