"""Runs a program with our libcudart in front of it, and stands aside for its streams, signals and status."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from wholeprog.compiler.sources import printable
from wholeprog.cuda import library, programs
from wholeprog.cuda.context import Settings
from wholeprog.cuda.recording.planning import checked_image
from wholeprog.cuda.recording.recorder import Recorder
from wholeprog.cuda.reports import Reporter
from wholeprog.cuda.server import Server
from wholeprog.errors import Error, FileError, PlanError
from wholeprog.runtime.device import open_device

_FORWARDED = {
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2,
    signal.SIGALRM,
}  # fmt: skip
_FROM_THE_TERMINAL = 0x80  # SI_KERNEL. Such a signal goes to the whole job, so the program has it already.
_POLL_SECONDS = 0.1


def execute(path: Path, arguments: Sequence[str], settings: Settings, options: str | None = None) -> int:
    """Returns the exit status, or minus the signal that ended the program. `options` are for nvcc."""
    is_source = path.suffix.lower() == ".cu"
    if options and not is_source:
        raise FileError(f"{path} is already built, so options for nvcc cannot apply")
    if settings.record and (settings.record.is_dir() or not os.access(settings.record.parent, os.W_OK)):
        raise FileError(f"cannot write {str(settings.record)!r}: it must be a file in a writable folder")
    with tempfile.TemporaryDirectory(prefix="wholeprog-") as name:
        folder = Path(name)
        program = None if is_source else programs.locate(path, folder)
        library.install(folder)
        program = program or programs.build(path, settings.target, options, folder)
        with closing(Server(settings)) as server:
            if program.libraries:
                server.reporter.note(f"{printable(path)} only sets cuBLAS up, so it runs without cuBLAS")
            # The search path serves dlopen, and preloading wins over a path that is built into the program.
            ours = [folder / library.RUNTIME_NAME, *program.libraries]
            preloaded = [] if {*name} & {*" :"} else list(map(os.fspath, ours))
            environment = os.environ | {
                library.SOCKET_VARIABLE: server.name,
                "LD_LIBRARY_PATH": _prepended("LD_LIBRARY_PATH", name),
                "LD_PRELOAD": ":".join([*filter(None, [os.environ.get("LD_PRELOAD")]), *preloaded]),
            }
            words = [os.fspath(path.with_suffix("") if is_source else path), *arguments]
            status = _run(program.path, words, environment)
            server.reporter.failed |= bool(settings.checks and settings.checks.errors)
            spoiled = status < 0 or server.reporter.failed
            recordings = server.recordings() if settings.record and not spoiled else []
    if settings.record and spoiled:
        server.reporter.note(f"{settings.record} was not written, because the run went wrong")
    elif settings.record:
        try:
            _save(recordings, settings, settings.record, server.reporter)
        except Error as error:
            server.reporter.finding(f"{settings.record} was not written: {error}")
    return status or int(server.reporter.failed)


def _save(recordings: list[Recorder], settings: Settings, path: Path, reporter: Reporter) -> None:
    if not recordings:
        raise PlanError("there was no launch, copy or fill to record")
    if len(recordings) > 1:
        raise PlanError(f"{len(recordings)} processes used the device, and a plan holds the work of one")
    try:
        with open_device(settings.device, settings.target) as device:
            checked_image(recordings[0], device).save(path)
    finally:
        for warning in recordings[0].warnings.values():
            reporter.note(f"warning: {warning}")


def _prepended(variable: str, entry: str) -> str:
    return ":".join(filter(None, [entry, os.environ.get(variable)]))


def _run(program: Path, words: list[str], environment: dict[str, str]) -> int:
    """A signal is taken by `sigtimedwait`, which tells who sent it. A handler gets any that it misses."""
    early: list[int] = []
    heeded = {each for each in _FORWARDED if signal.getsignal(each) is not signal.SIG_IGN}
    before = {each: signal.signal(each, lambda number, _: early.append(number)) for each in heeded}
    before[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, lambda *_: None)
    try:
        try:
            child = subprocess.Popen(words, executable=program, env=environment, close_fds=False)
        except OSError as error:
            raise FileError(f"cannot run {words[0]!r}: {error.strerror}") from None
        while child.poll() is None:
            while early:
                child.send_signal(early.pop(0))
            taken = signal.sigtimedwait(before, _POLL_SECONDS)
            if taken and taken.si_signo in heeded and taken.si_code != _FROM_THE_TERMINAL:
                child.send_signal(taken.si_signo)
        return child.returncode
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
