"""Programs inside XLA. An executable carries the text of its programs, so it can be cached on disk.
When XLA loads one, it has them compiled here, and it says when it is done with them."""

import ctypes
import functools
import importlib.resources
import json
import threading
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from ctypes import c_char_p, c_int64, c_void_p

import jax

from neuralode.native import generator, machine

TARGET = "neuralode_native"
MOST_IDLE = 32  # programs that are kept although no executable holds them
# Places in the structs of xla/ffi/api/c_api.h, counted in words.
FRAME_API, FRAME_CONTEXT, FRAME_ATTRIBUTES = 2, 3, 20
API_CREATE_ERROR, API_SET_STATE = 6, 13
INTERNAL_ERROR = 13

Handler = ctypes.CFUNCTYPE(c_void_p, c_void_p)


class LoadedCode(ctypes.Structure):
    _fields_ = (("run", c_void_p), ("tiles", c_int64), ("workers", c_int64), ("users", c_int64))


_programs: dict[bytes, LoadedCode] = {}  # the latest last
_lock = threading.Lock()
_compiler = ThreadPoolExecutor(min(machine.CORES, 2), "neuralode compiler")


@functools.lru_cache(MOST_IDLE)
def _generated(text: str, optimise: bool) -> Future[bytes]:
    return _compiler.submit(machine.object_code, text, optimise)


def start_compiling(text: str) -> bool:
    """LLVM works while JAX goes on. Returns whether it optimises."""
    optimise = not jax.config.read("jax_disable_most_optimizations")
    _generated(text, optimise)
    return optimise


def pack(texts: list[str], tiles: int, workers: int) -> bytes:
    """What an executable carries of a program: LLVM modules, one of which defines `@run`."""
    with _lock:
        _register()
    modules = [(text, start_compiling(text)) for text in texts]
    return zlib.compress(json.dumps([modules, tiles, workers]).encode(), 1)


def _retained(source: bytes) -> LoadedCode:
    modules, tiles, workers = json.loads(zlib.decompress(source))
    with _lock:
        program = _programs.pop(source, None)
        if program is None:
            library = machine.load([_generated(*x).result() for x in modules], "run")
            program = LoadedCode(library["run"], tiles, workers, 0)
            program.library = library
        for key in [key for key, x in _programs.items() if not x.users][:-MOST_IDLE]:
            del _programs[key]
        _programs[source] = program
        Handler(_register()["retain"])(ctypes.addressof(program))
    return program


def _words(address: int) -> ctypes.Array:
    return (c_int64 * 32).from_address(address)


def _ask(api: int, slot: int, *fields: int) -> int | None:
    request = (c_int64 * (2 + len(fields)))(8 * (2 + len(fields)), 0, *fields)
    return Handler(_words(api)[slot])(request)


@Handler
def _instantiate(address: int) -> int | None:
    frame, handler = _words(address), _register()
    try:
        start, length = _words(_words(frame[FRAME_ATTRIBUTES])[0])[:2]
        program = _retained(ctypes.string_at(start, length))
    except BaseException as error:  # nothing may be raised into XLA
        message = c_char_p(f"The native compiler failed: {error!r}".encode())
        text = ctypes.cast(message, c_void_p).value or 0
        return _ask(frame[FRAME_API], API_CREATE_ERROR, text, INTERNAL_ERROR)
    state = frame[FRAME_CONTEXT], 0, handler["type_id"], ctypes.addressof(program)
    return _ask(frame[FRAME_API], API_SET_STATE, *state)


@functools.cache
def _register() -> dict[str, int]:
    text = importlib.resources.files(__package__).joinpath("handler.ll").read_text()
    names = "handle", "retain", "release", "type_id", "instantiate"
    library = machine.load([generator.object_code(text, 0, True)], *names)
    info = (c_int64 * 3)(24, 0, library["release"])
    # XLA may use these while Python shuts down, so they are never freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, info, _programs, _instantiate)))
    jax.devices("cpu")  # until then JAX only queues a registration
    type_id, type_info = (
        jax.ffi.pycapsule(c_void_p(x)) for x in (library["type_id"], ctypes.addressof(info))
    )
    jax.ffi.register_ffi_type(TARGET, {"type_id": type_id, "type_info": type_info})
    _words(library["instantiate"])[0] = ctypes.cast(_instantiate, c_void_p).value
    handler = jax.ffi.pycapsule(Handler(library["handle"]))
    jax.ffi.register_ffi_target(TARGET, {"instantiate": handler, "execute": handler})
    return {name: library[name] for name in names}
