"""Starts Umbel's processes by forking a template process, in place of a fresh interpreter.

An interpreter needs over a second to import Flower and Umbel, and several more for PyTorch. A
template has imported them once. While `enabled()` is in force, `subprocess.Popen` asks a template
for a fork whenever it is to run `python -m umbel ...` or one of Umbel's own children, such as the
engine. The fork is a child of the caller, has no threads, and gets the arguments, environment,
folder, descriptors, process group, limits and cores that a fresh interpreter would have had.

A fresh interpreter is still started:

- in a test that is marked `fresh_processes`, since its subject is start-up, imports or memory;
- if the command has a `preexec_fn`, a terminal, or any prefix but `nsenter --net=FILE`;
- if it changes a variable that Python or a library reads only once, such as OMP_NUM_THREADS;
- on a system that cannot fork a sibling, which is any but Linux on x86-64 or ARM64.
"""

import atexit
import ctypes
import gc
import importlib
import inspect
import os
import pickle
import pkgutil
import platform
import re
import resource
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from umbel.runtime.environment import app_environment

# The cluster comes first, since it sets variables that gRPC reads when Flower imports it.
_PACKAGES = ("umbel.cluster", "umbel.simulation", "umbel.cli")
# An app that imports one of these at the top of a file gets a template with these modules.
_LIBRARIES = {"torch": ("torch", "torch._dynamo"), "sklearn": ("sklearn.datasets",)}
_READ_AT_START = re.compile(r"PYTHON(?!PATH)|LANG|LC_|LD_|GLIBC_|FLWR_|.*_THREADS$")
_LIMITS = (resource.RLIMIT_NOFILE, resource.RLIMIT_AS, resource.RLIMIT_FSIZE)
_MAX_REQUEST_BYTES = 1 << 18
_MAX_DESCRIPTORS = 32

_SYS_CLONE = {"x86_64": 56, "aarch64": 220}.get(platform.machine())
_CLONE_PARENT, _CLONE_CHILD_CLEARTID, _CLONE_CHILD_SETTID = 0x8000, 0x200000, 0x1000000
_PR_GET_TID_ADDRESS = 40
_libc = ctypes.PyDLL(None)

_execute_child = subprocess.Popen._execute_child
_lock = threading.Lock()
_templates = {}  # by PYTHONPATH and libraries
_usual_environment = {}  # that of the tests, before any of them changes it


@dataclass
class _Request:
    """What a fork must take over from the process that asks for it."""

    arguments: list[str]  # those after `python`
    environment: dict[str, str]
    directory: str
    descriptors: list[int]  # the numbers that the descriptors sent along must get
    process_group: int | None  # None for a session of its own, and 0 for a group of its own
    cores: set[int]
    limits: dict[int, tuple[int, int]]
    umask: int
    network_namespace: str | None


@dataclass
class _Template:
    """The caller's end of a template process, which exits when `control` closes."""

    pid: int
    control: socket.socket
    process: subprocess.Popen | None = None

    @classmethod
    def start(cls, environment, libraries):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        root = str(Path(__file__).parents[1])
        code = (
            f"import sys; sys.path.append({root!r}); from {__name__} import main; "
            f"sys.path.pop(); main({theirs.fileno()}, {libraries})"
        )
        with theirs:
            # With pipes, since `sys.stdout` remembers whether its first descriptor could seek.
            process = subprocess.Popen(
                [sys.executable, "-Pc", code],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=app_environment(environment, 1),
                cwd="/",
            )
        with process.stdout:
            assert ours.recv(1), process.stdout.read().decode()
        return cls(process.pid, ours, process)

    def fork(self, request, descriptors):
        """The pid of a new child of this process, once it is in its process group."""
        socket.send_fds(self.control, [pickle.dumps(request)], descriptors)
        answer = pickle.loads(self.control.recv(_MAX_REQUEST_BYTES))
        if isinstance(answer, Exception):
            raise answer
        return answer


@contextmanager
def enabled():
    """Let `subprocess.Popen` fork Umbel's processes from templates."""
    _usual_environment.update(os.environ)
    if sys.platform == "linux" and _SYS_CLONE and _thread_id_address():
        subprocess.Popen._execute_child = _fork_or_execute_child
    try:
        yield
    finally:
        subprocess.Popen._execute_child = _execute_child
        for template in _templates.values():
            template.control.close()
            template.process.wait()


@contextmanager
def disabled():
    """Let `subprocess.Popen` start fresh interpreters for a while."""
    with mock.patch.object(subprocess.Popen, "_execute_child", _execute_child):
        yield


def template_pids():
    """The templates are children of this process that outlive a test."""
    return {template.pid for template in _templates.values()}


def _fork_or_execute_child(popen, *arguments):
    """Stands in for the method of `Popen` that starts the child once the pipes are made."""
    options = inspect.signature(_execute_child).bind(popen, *arguments).arguments
    streams = {0: options["p2cread"], 1: options["c2pwrite"], 2: options["errwrite"]}
    descriptors = {number: number if fd == -1 else fd for number, fd in streams.items()}
    descriptors |= {fd: fd for fd in options["pass_fds"]}
    request = _request_for(options, descriptors)
    if not request:
        _execute_child(popen, *arguments)
        return
    with _lock:
        popen.pid = _template_for(request).fork(request, list(descriptors.values()))
    popen._child_created = True
    pipe_ends = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
    popen._close_pipe_fds(*(options[name] for name in pipe_ends))


def _request_for(options, descriptors):
    """The request for a fork, or None if this child must be a fresh process."""
    if not isinstance(options["args"], list | tuple) or options["preexec_fn"]:
        return None
    program, *arguments = map(os.fsdecode, options["args"])
    namespace = None
    if program == "nsenter" and arguments[0].startswith("--net="):
        namespace, program, *arguments = arguments[0].removeprefix("--net="), *arguments[1:]
    given = os.environ if options["env"] is None else options["env"]
    environment = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
    usual = [app_environment(_usual_environment, 1)]
    if arguments[:2] == ["-m", "umbel"]:
        usual.append(_usual_environment)
    elif arguments[:2] != ["-P", "-c"]:  # which is how Umbel starts its own children
        return None
    if (
        program != sys.executable
        or _read_at_start(environment) not in map(_read_at_start, usual)
        or any(os.isatty(descriptors[number]) for number in (1, 2))
    ):
        return None
    group = os.getpgrp() if options["process_group"] == -1 else options["process_group"]
    os.umask(umask := os.umask(0o22))
    return _Request(
        arguments,
        environment,
        directory=str(Path(options["cwd"] or ".").absolute()),
        descriptors=list(descriptors),
        process_group=None if options["start_new_session"] else group,
        cores=os.sched_getaffinity(0),
        limits={limit: resource.getrlimit(limit) for limit in _LIMITS},
        umask=umask,
        network_namespace=namespace,
    )


def _read_at_start(environment):
    return {name: value for name, value in environment.items() if _READ_AT_START.match(name)}


def _template_for(request):
    if "own" in _templates:
        return _templates["own"]
    libraries = _libraries_of_app(request)
    key = request.environment.get("PYTHONPATH"), libraries
    if key not in _templates:
        path = {"PYTHONPATH": key[0]} if key[0] else {}
        _templates[key] = _Template.start(_usual_environment | path, libraries)
    return _templates[key]


def _libraries_of_app(request):
    """The app's folder is the working directory of an engine, and an argument of a command."""
    folders = [os.path.join(request.directory, word) for word in ["", *request.arguments]]  # noqa: PTH118
    apps = [Path(folder) for folder in folders if os.path.isfile(f"{folder}/pyproject.toml")]  # noqa: PTH113
    source = b"\n".join(file.read_bytes() for app in apps for file in app.glob("**/*.py"))
    imports = re.findall(rb"^(?:import|from) [\w, ]+", source, re.MULTILINE)
    words = re.findall(r"\w+", b" ".join(imports).decode())
    return tuple(library for library in _LIBRARIES if library in words)


def main(control_fd, libraries):
    """Be a template, and in each fork, run what its request asks for."""
    gc.disable()
    _usual_environment.update(os.environ)
    for package in map(importlib.import_module, _PACKAGES):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if "ray" not in module.name.split("."):
                importlib.import_module(module.name)
    for name in ("umbel.api", *(name for library in libraries for name in _LIBRARIES[library])):
        importlib.import_module(name)
    set_by_imports = {name: os.environ[name] for name in os.environ.keys() - _usual_environment}
    gc.freeze()
    gc.enable()

    control = socket.socket(fileno=control_fd)
    control.send(b".")
    request = _serve(control)
    # A command gets a template of its own, since its engine must be its own child.
    while request.arguments[0] == "-m" and (own := _fork_own_template()):
        request = _serve(own)
    os.environ.clear()
    os.environ.update(set_by_imports | request.environment)
    _run_and_exit(request.arguments)


def _serve(control):
    """Fork for each request. Only the forks return, set up as their request says."""
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    while True:
        data, received, *_ = socket.recv_fds(control, _MAX_REQUEST_BYTES, _MAX_DESCRIPTORS)
        if not data:
            os._exit(0)
        if not _fork_sibling():
            break
        for fd in received:
            os.close(fd)
    request = pickle.loads(data)
    try:
        _take_over(request)
    except OSError as error:
        control.send(pickle.dumps(error))
        os._exit(255)
    signal.signal(signal.SIGINT, on_interrupt)
    control.send(pickle.dumps(os.getpid()))
    control.close()
    # Each descriptor first moves out of the way, since its number may be one that is wanted.
    unused = max(*received, *request.descriptors) + 1
    for offset, fd in enumerate(received, unused):
        os.dup2(fd, offset)
        os.close(fd)
    for offset, fd in enumerate(request.descriptors, unused):
        os.dup2(offset, fd)
        os.close(offset)
    return request


def _take_over(request):
    os.chdir(request.directory)
    if request.network_namespace:
        with Path(request.network_namespace).open("rb") as namespace:
            if _libc.setns(namespace.fileno(), 0):
                raise OSError(f"cannot enter {request.network_namespace}")
    if request.process_group is None:
        os.setsid()
    else:
        os.setpgid(0, request.process_group)
    os.sched_setaffinity(0, request.cores)
    os.umask(request.umask)
    for limit, values in request.limits.items():
        resource.setrlimit(limit, values)
    tempfile.tempdir = None
    # Or all forks would draw the same numbers, and a run that forgot its seed would still repeat.
    sys.modules["numpy"].random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _fork_own_template():
    """Give this process a template. In that template, return its end of the socket."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if pid := os.fork():
        theirs.close()
        _templates["own"] = _Template(pid, ours)
        subprocess.Popen._execute_child = _fork_or_execute_child
        return None
    ours.close()
    # The caller of the command waits for the end of these pipes.
    os.closerange(3, theirs.fileno())
    os.closerange(theirs.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):
        os.dup2(nothing, fd)
    os.close(nothing)
    return theirs


def _run_and_exit(arguments):
    """Exit as Python does, but leave the modules be: freeing them would copy all shared pages."""
    status = 0
    try:
        _run(arguments)
    except SystemExit as request:
        if not isinstance(request.code, int | None):
            raise
        status = request.code or 0
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def _run(arguments):
    if arguments[0] == "-m":
        sys.path.insert(0, str(Path.cwd()))
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        _, option, code, *rest = arguments
        sys.argv = [option, *rest]
        exec(code, vars(sys.modules["__main__"]))


def _fork_sibling():
    """As `os.fork`, but the new process is a child of this one's parent, which can wait for it."""
    flags = _CLONE_PARENT | _CLONE_CHILD_SETTID | _CLONE_CHILD_CLEARTID | signal.SIGCHLD
    address = _thread_id_address()
    ctypes.pythonapi.PyOS_BeforeFork()
    # The address is the fourth argument on x86-64, and the fifth on ARM64.
    pid = _libc.syscall(_SYS_CLONE, ctypes.c_long(flags), None, None, address, address)
    assert pid >= 0, "the system refused to fork"
    if pid:
        ctypes.pythonapi.PyOS_AfterFork_Parent()
    else:
        ctypes.pythonapi.PyOS_AfterFork_Child()
    return pid


def _thread_id_address():
    """Where the C library keeps this thread's id, which the kernel must renew in a fork."""
    address = ctypes.c_void_p()
    _libc.prctl(_PR_GET_TID_ADDRESS, ctypes.byref(address), None, None, None)
    return address
