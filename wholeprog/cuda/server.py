"""Answers the program's calls. Each of its threads connects by itself, and has a thread here."""

from __future__ import annotations

import os
import secrets
import socket
import struct
import threading
import traceback
from contextlib import suppress

from wholeprog.cuda.abi import CudaError, Status
from wholeprog.cuda.api import CALLS, ApiCall
from wholeprog.cuda.blocks import Origin
from wholeprog.cuda.context import Caller, Context, Settings
from wholeprog.cuda.host import FRAMES, REPLY, Greeting, HostProcess, ProgramGone, run_on
from wholeprog.cuda.modules import Registry
from wholeprog.cuda.recording.recorder import Recorder
from wholeprog.cuda.reports import Reporter, describe_call
from wholeprog.errors import Error

# Requests that are no function of the API, and the flags of a request.
ATTEND, FINISH, REFUSAL = range(0xFFFF_FFF0, 0xFFFF_FFF3)
PER_THREAD, IN_HOST_FUNCTION, HAS_PERMIT = 1, 2, 4

_REQUEST = struct.Struct(f"IIQQ{8 * FRAMES}s")
_GREETING = struct.Struct("3q8Q")
_CREDENTIALS = struct.Struct("3i")
_LONGEST_REQUEST = 512
# What NVIDIA's own runtime and libraries first ask of a driver, where a script has started them.
_FIRST_ASKED = ("cuDriverGetVersion", "cuGetExportTable")
_FOREIGN_RUNTIME = (
    "cuDriverGetVersion and cuGetExportTable are not implemented. A static CUDA runtime calls them, as do "
    "cuBLAS and cuDNN: link with `nvcc -cudart shared`, and without those libraries"
)
_SUCCESS = bytes(REPLY.size)


class Server:
    """Listens on an abstract socket, `name`, and keeps a context for each process that connects."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.reporter = Reporter()
        self.contexts: list[Context] = []
        self.name = f"wholeprog-{secrets.token_hex(16)}"
        self._lock = threading.Lock()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(f"\0{self.name}")
        self._listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._accept, daemon=True).start()

    def recordings(self) -> list[Recorder]:
        """Once the program has ended: what each of its processes did, if anything."""
        for context in self.contexts:
            with context.lock:
                context.backlog.close()
                context.stop_recording()
        return [each.recording for each in self.contexts if each.recording and each.recording.steps]

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        with self._lock:
            for context in self.contexts:
                context.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _context(self, pid: int, greeting: Greeting) -> Context:
        """A process that has called exec keeps its number and is new all the same, and so is its greeting."""
        with self._lock:
            by_process = {each.host.pid: each for each in self.contexts}
            if pid in by_process and by_process[pid].host.greeting == greeting:
                return by_process[pid]
            self._close_ended()
            registry = Registry()
            if greeting.first_process != pid and greeting.first_process in by_process:
                registry = by_process[greeting.first_process].registry.copy()
            self.contexts.append(Context(self._settings, HostProcess(pid, greeting), self.reporter, registry))
            return self.contexts[-1]

    def _close_ended(self) -> None:
        """A script may run many programs, and those that have ended need their memory only to be recorded."""
        for context in [] if self._settings.record else list(self.contexts):
            if not os.path.exists(f"/proc/{context.host.pid}"):
                self.contexts.remove(context)
                context.close()

    def _serve(self, thread: socket.socket) -> None:
        """Closing the connection ends a program that is still in a call, so any error is told first."""
        with thread:
            credentials = thread.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            pid, user, _ = _CREDENTIALS.unpack(credentials)
            try:
                if user == os.geteuid() and len(greeting := thread.recv(_LONGEST_REQUEST)) == _GREETING.size:
                    _converse(Caller(self._context(pid, Greeting(*_GREETING.unpack(greeting))), thread))
            except (ProgramGone, ConnectionError):
                pass
            except (Error, OSError) as error:
                self.reporter.finding(f"process {pid} cannot be served: {error}")
            except Exception:
                self.reporter.finding(traceback.format_exc())


def _converse(caller: Caller) -> None:
    thread, context = caller.thread, caller.context
    while request := thread.recv(_LONGEST_REQUEST):
        number, flags, posted, epoch, frames = _REQUEST.unpack_from(request)
        if number == ATTEND:
            assert caller.host.attendant
            caller.host.attendant.set_result(thread.dup())
            return
        call = CALLS[number] if number < len(CALLS) else _OURS[number]
        caller.origin, caller.per_thread = Origin(call.name, frames), bool(flags & PER_THREAD)
        caller.epoch, caller.permit = None if flags & HAS_PERMIT else epoch, b""
        with context.lock:
            if not context.backlog.closed:
                context.mailbox.collect(posted, epoch)
            result = _answer(caller, call, call.arguments.unpack_from(request, _REQUEST.size), flags)
            if printed := context.backlog.engine.printed:
                text = bytes(printed)
                printed.clear()
                run_on(thread, caller.host.greeting.print, caller.host.place(thread, text), len(text))
        thread.send(REPLY.pack(0, result, 0, 0, 0, 0, 0) if result else _SUCCESS + caller.permit)


def _answer(caller: Caller, call: ApiCall, arguments: tuple[object, ...], flags: int) -> int | None:
    context = caller.context
    try:
        if context.backlog.closed:
            raise ProgramGone
        if call.needs_device and (context.backlog.sticky or flags & IN_HOST_FUNCTION):
            raise CudaError(context.backlog.sticky or Status.NotPermitted)
        return call.answer(caller, *arguments)
    except CudaError as error:
        if error.reason:
            context.reporter.note(
                f"{describe_call(caller.host, caller.origin)}: {error.reason}", error.reason
            )
            context.reporter.failed |= error.fatal
        status = error.status
    except Error as error:
        context.reporter.finding(f"{describe_call(caller.host, caller.origin)}: {error}")
        status = Status.Unknown
    if status is not Status.NotReady:
        caller.last_error = status
    return status


def _finish(caller: Caller) -> None:
    caller.context.backlog.finish_before_exit()


def _refuse(caller: Caller, name: int) -> None:
    called = caller.host.text(name).removesuffix("_ptsz").removesuffix("_ptds")
    site = caller.host.site(caller.origin.frames)
    message = f"{called} is not implemented" + (site and f"; it was called{site}")
    caller.context.reporter.note(_FOREIGN_RUNTIME if called in _FIRST_ASKED else message, called)
    raise CudaError(Status.NotSupported)


_OURS = {
    FINISH: ApiCall("exit", _finish, struct.Struct(""), False),
    REFUSAL: ApiCall("", _refuse, struct.Struct("Q"), False),
}
