from __future__ import annotations

import reprlib
import zipfile
from typing import Any

import click
import numpy as np

from ferrule.cli.common import echo, feed_options, make_feed, open_session, session_options
from ferrule.errors import InvalidArgument
from ferrule.graph import DType


@click.command("run")
@session_options
@feed_options
@click.option("-f", "--fetch", "names", multiple=True, metavar="NAME", help="An output or any intermediate value.")
@click.option("-o", "--output", type=click.Path(dir_okay=False), help="Save the results to this .npz or .npy file.")
def command(files: list[str], sizes: list[str], seed: int, names: list[str], output: str | None, **how: Any) -> None:
    """Run a model once, and summarise or save its outputs."""
    session = open_session(**how)
    names = list(names) or [found.name for found in session.get_outputs()]
    feed = make_feed(session._engine.interface, files, sizes, seed)
    results = dict(zip(names, session.run(names, feed), strict=True))
    for name, result in results.items():
        echo(f"{name}: {summarize(result)}")
    if output is not None:
        _save(results, output)


def summarize(result: Any) -> str:
    if not isinstance(result, np.ndarray):
        return f"{len(result)} items: {reprlib.repr(result)}" if isinstance(result, list) else reprlib.repr(result)
    dtype = DType.from_numpy(result.dtype)
    text = f"{dtype}{list(result.shape)}"
    if result.size > 8 and (dtype.is_float or dtype.is_integer):
        numbers = result.astype(np.float64)
        if (finite := numbers[np.isfinite(numbers)]).size:
            text += f"  min {finite.min():.6g}  mean {finite.mean():.6g}  max {finite.max():.6g}"
        if finite.size < numbers.size:
            text += f"  {np.isnan(numbers).sum()} NaN, {np.isinf(numbers).sum()} infinite"
    first = result.flat[:8]
    shown = [f"{x:.6g}" for x in first.astype(float)] if dtype.is_float else map(repr, first.tolist())
    return f"{text}\n  [{', '.join(shown)}{', ...' if result.size > 8 else ''}]"


def _save(results: dict[str, Any], path: str) -> None:
    arrays = {key: array for name, result in results.items() for key, array in _as_arrays(name, result).items()}
    if path.endswith(".npy"):
        if len(arrays) != 1:
            raise InvalidArgument(f"a .npy file holds one array, and there are {len(arrays)}. Use .npz, or --fetch.")
        np.save(path, *arrays.values())
        return
    # numpy.savez takes names as keywords, and an output may be called `file`.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _as_arrays(name: str, result: Any) -> dict[str, Any]:
    """In forms that load without pickle."""
    if isinstance(result, np.ndarray):
        dtype = DType.from_numpy(result.dtype)
        if dtype >= DType.BFLOAT16:
            return {name: result.astype(np.float32 if dtype.is_float else np.int8)}
        return {name: result.astype(str) if dtype is DType.STRING else result}
    if isinstance(result, dict):
        return {f"{name}.keys": np.array(list(result)), name: np.array(list(result.values()))}
    if result and isinstance(result[0], dict):
        return {f"{name}.keys": np.array(list(result[0])), name: np.array([list(row.values()) for row in result])}
    return {key: x for i, item in enumerate(result or ()) for key, x in _as_arrays(f"{name}.{i}", item).items()}
