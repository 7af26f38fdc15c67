"""A profile in the JSON trace-event format, which Perfetto opens: a track of batches and one of launches."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from wholeprog.analysis.timings import Integers, TimedRun

_PROCESS, _BATCH_TRACK, _LAUNCH_TRACK = 1, 2, 3
_CHUNK = 1 << 14  # events, so that memory does not grow with the trace
_GZIP_WINDOW = 16 + zlib.MAX_WBITS


def trace_chunks(profile: TimedRun) -> Iterator[bytes]:
    process = f"{profile.device}: launches serialised" + ", times modelled" * profile.modelled
    names = [
        _naming("process_name", _PROCESS, process),
        _naming("thread_name", _BATCH_TRACK, "batches"),
        _naming("thread_name", _LAUNCH_TRACK, "launches"),
    ]
    yield ('{"displayTimeUnit":"ns","traceEvents":[\n' + ",\n".join(names)).encode()
    for events in (_batch_events(profile), _launch_events(profile)):
        yield from ("".join(chunk).encode() for chunk in events)
    yield b"\n]}\n"


def gzipped(chunks: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(1, wbits=_GZIP_WINDOW)
    yield from map(compressor.compress, chunks)
    yield compressor.flush()


def batch_bounds(profile: TimedRun) -> tuple[Integers, Integers]:
    """The positions in `profile.launches` of each batch's first launch, and of its last."""
    firsts = np.flatnonzero(np.diff(profile.launches["batch"], prepend=-1))
    return firsts, np.append(firsts[1:], len(profile.launches)) - 1


def _batch_events(profile: TimedRun) -> Iterator[list[str]]:
    (firsts, lasts), launches, groups = batch_bounds(profile), profile.launches, profile._groups("batch")
    openings = {key: _opening(_BATCH_TRACK, groups.name_of(key), "batch") for key in groups.ranking.tolist()}
    columns = (
        groups.keys[firsts],
        launches["start"][firsts],
        launches["end"][lasts],
        launches["batch"][firsts],
    )
    for chunk in _chunks(*columns):
        yield [
            f'{openings[key]}{_span(start, end)},"args":{{"batch":{entry}}}}}'
            for key, start, end, entry in chunk
        ]


def _launch_events(profile: TimedRun) -> Iterator[list[str]]:
    description, launches, costs = profile.image.description, profile.launches, profile._costs
    openings = [
        _opening(_LAUNCH_TRACK, label.source, description.kernels[label.kernel].name)
        for label in description.labels
    ]
    ordinals = launches["launch"]
    shape = [
        profile.image.qmd_column(f"{kind}_{axis}")[ordinals] for kind in ("grid", "block") for axis in "xyz"
    ]
    counted = (costs.flops, costs.bytes, costs.seconds * 1e9) if costs else ()
    arguments = '"launch":%d,"grid":"%dx%dx%d","block":"%dx%dx%d"'
    arguments += ',"flops":%d,"bytes":%d,"estimate_ns":%.0f' if costs else ""
    for chunk in _chunks(
        profile._label_numbers, launches["start"], launches["end"], ordinals, *shape, *counted
    ):
        yield [
            f'{openings[label]}{_span(start, end)},"args":{{{arguments % tuple(values)}}}}}'
            for label, start, end, *values in chunk
        ]


def _chunks(*columns: Any) -> Iterator[Iterable[tuple[Any, ...]]]:
    for start in range(0, len(columns[0]), _CHUNK):
        yield zip(*(column[start : start + _CHUNK].tolist() for column in columns), strict=True)


def _naming(what: str, track: int, name: str) -> str:
    return _json({"ph": "M", "name": what, "pid": _PROCESS, "tid": track, "args": {"name": name}})


def _opening(track: int, name: str, category: str) -> str:
    """The start of a complete event, with the comma that parts it from the last."""
    fields = {"ph": "X", "pid": _PROCESS, "tid": track, "name": name, "cat": category}
    return f",\n{_json(fields)[:-1]},"


def _json(fields: dict[str, Any]) -> str:
    """Perfetto shows an event's name with its escapes undecoded, so only what must be escaped is."""
    text = json.dumps(fields, separators=(",", ":"), ensure_ascii=False)
    text = text.replace("\\\\", "\\u005c")  # it takes the quote after any backslash to be escaped
    return text.encode(errors="backslashreplace").decode()  # a lone surrogate has no UTF-8


def _span(start: int, end: int) -> str:
    """The format counts in microseconds."""
    return f'"ts":{start / 1000:.3f},"dur":{(end - start) / 1000:.3f}'
