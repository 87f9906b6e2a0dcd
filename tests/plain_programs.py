"""Small, ordinary programs, for comparing a rank with plain Python. Each runs in an empty folder of its own."""

import random
import textwrap

WRITTEN = {
    "docstring": """
        "A bare string."
        print(__doc__, __name__, sys.modules["__main__"].__dict__ is globals())
    """,
    "main_attributes": """
        names = ("__package__", "__cached__", "__spec__", "__loader__", "__annotations__", "__builtins__", "__file__")
        print([type(globals().get(name, ...)).__name__ for name in names])
    """,
    "locals_kept": """
        def train(lr=0.1):
            config = locals()
            later = time.sleep(1.5)
            print(config)
        train()
    """,
    "locals_edited": """
        def train(lr=0.1):
            config = locals()
            config["lr"] = 5
            time.sleep(1.5)
            print(config["lr"])
        train()
    """,
    "freed_on_time": """
        class Big:
            def __del__(self):
                print("freed")
        def step():
            big = Big()
            time.sleep(1)
        step()
        print("after")
    """,
    "no_children": """
        for _ in range(2):
            if os.fork() == 0:
                os._exit(0)
        count = 0
        try:
            while True:
                os.wait()
                count += 1
        except ChildProcessError:
            print(count)
    """,
    "no_threads": "print(threading.enumerate() == [threading.main_thread()], threading.active_count())",
    "descriptors": "print([os.open(os.devnull, os.O_RDONLY) for _ in range(12)])",
    "closes_descriptors": """
        os.closerange(3, 256)
        with open("a.txt", "w") as file:
            time.sleep(1)
            file.write("mine")
    """,
    "no_exception_is_being_handled": """
        print(sys.exc_info())
        try:
            raise KeyError
        except KeyError as error:
            print(error.__context__)
    """,
    "signal_dispositions": """
        for name in ("SIGTERM", "SIGCHLD", "SIGPIPE", "SIGUSR1", "SIGALRM"):
            print(name, signal.getsignal(getattr(signal, name)))
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.set_wakeup_fd(-1))
    """,
    "alarm": """
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(7))
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        time.sleep(30)
    """,
    "collector": "import gc; print(gc.isenabled(), gc.get_threshold(), sys.getrecursionlimit(), sys.gettrace())",
    "interrupt": "atexit.register(print, 'bye'); raise KeyboardInterrupt",
    "killed": "atexit.register(print, 'never'); os.kill(os.getpid(), signal.SIGTERM); time.sleep(5)",
    "exit_with_text": "sys.exit('it went wrong')",
    "exit_256": "print('x'); sys.exit(256)",
    "hard_exit": "atexit.register(print, 'never'); print('x'); os._exit(4)",
    "exit_in_handler": "atexit.register(os._exit, 6)",
    "handler_raises": "atexit.register(print, 'second'); atexit.register(int, 'x')",
    "handlers_cleared": "atexit.register(print, 'never'); atexit._clear()",
    "hook_exits": "sys.excepthook = lambda *_: sys.exit(9); raise ValueError",
    "hook_raises": "sys.excepthook = lambda *_: print('in hook') or 1 / 0; raise ValueError",
    "hook_sees_frames": """
        import traceback
        sys.excepthook = lambda kind, error, trace: print(traceback.extract_tb(trace)[-1].name, error)
        def step():
            raise ValueError("bad batch")
        step()
    """,
    "child_raises": """
        if os.fork() == 0:
            raise ValueError("in the child")
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """,
    "child_runs_to_the_end": """
        atexit.register(print, "bye")
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """,
    "pool": """
        import multiprocessing
        with multiprocessing.Pool(2) as pool:
            print(pool.map(abs, [-1, -2]), len(multiprocessing.active_children()))
    """,
    "process_is_joined": """
        import multiprocessing
        multiprocessing.Process(target=lambda: time.sleep(0.3) or Path("late.txt").write_text("x")).start()
    """,
    "executor_is_joined": """
        from concurrent.futures import ThreadPoolExecutor
        ThreadPoolExecutor(1).submit(lambda: time.sleep(0.3) or Path("late.txt").write_text("x"))
    """,
    "pipe_reaches_its_end": """
        import subprocess
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        child.communicate(b"through\\n")
    """,
    "work_left_to_a_child": "os.system('(sleep 0.5; echo whole > late.txt) &')",
    "replaced_stdout": """
        class Later:
            def write(self, text):
                kept.append(text)
            def flush(self):
                os.write(1, "".join(kept).encode())
                kept.clear()
        kept = []
        sys.stdout = Later()
        print("late")
    """,
    "flush_fails": """
        class Broken:
            write = len
            def flush(self):
                raise OSError
        sys.stdout = Broken()
    """,
    "closed_stdout": "print('x'); sys.stdout.close()",
    "c_library_buffer": """
        import ctypes
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"buffered in C", ctypes.c_void_p(libc.fopen(b"c.txt", b"w")))
    """,
    "generator_is_closed": """
        def steps():
            try:
                yield
            finally:
                os.write(1, b"closed\\n")
        running = steps()
        next(running)
    """,
    "temporary_folder": "import tempfile; kept = tempfile.TemporaryDirectory(dir=os.getcwd())",
    "shelf": """
        import dbm.dumb, shelve
        shelf = shelve.Shelf(dbm.dumb.open("db"), writeback=True)
        shelf.setdefault("a", []).append(1)
    """,
    "log_is_flushed": """
        import logging.handlers
        handler = logging.handlers.MemoryHandler(100, target=logging.FileHandler("my.txt"))
        logger = logging.Logger("mine")
        logger.addHandler(handler)
        logger.info("kept back")
    """,
}

# A generated program makes some resources, lets something hold each, does more on the side, and ends.
_RESOURCES = [
    "thing = open('{0}.txt', 'w'); thing.write('text')",
    "import zipfile; thing = zipfile.ZipFile('{0}.zip', 'w'); thing.writestr(zipfile.ZipInfo('a'), 'b')",
    "import gzip; thing = gzip.GzipFile('{0}.gz', 'wb', mtime=0); thing.write(b'text')",
    "class Last:\n    def __del__(self, make=os.mkdir):\n        make('{0}')\nthing = Last()",
    "import weakref\nclass Thing: pass\nthing = Thing(); weakref.finalize(thing, os.mkdir, '{0}')",
]
_HOLDERS = [
    "kept_{0} = thing",
    "class Holder_{0}:\n    kept = thing",
    "def function_{0}(kept=thing): pass",
    "sys.kept_{0} = thing",
    "import types; sys.modules['{0}'] = types.ModuleType('{0}'); sys.modules['{0}'].kept = thing",
]
# What Python does with this depends on whether torch is loaded, because torch keeps `typing` alive to the very end.
_HOLDER_WITHOUT_TORCH = "import typing\nclass Cached_{0}:\n    kept = thing\ntyping.Optional[Cached_{0}]"
_ON_THE_SIDE = [
    "atexit.register(print, 'handler {0}')",
    "threading.Thread(target=lambda: time.sleep(0.2) or Path('{0}.saved').write_text('whole')).start()",
    "threading.Timer(0.1, os.mkdir, ['{0}.timer']).start()",
    "sys.excepthook = lambda kind, error, trace: print('hook {0}', kind.__name__)",
    "print('{0}', end='')",
]
_ENDINGS = ["pass", "pass", "sys.exit()", "sys.exit(3)", "raise ValueError('bad')", "assert False"]


def generated(seed, has_torch):
    rng = random.Random(seed)
    parts = []
    holders = _HOLDERS if has_torch else [*_HOLDERS, _HOLDER_WITHOUT_TORCH]
    for name in "abc"[: rng.randint(1, 3)]:
        parts += [rng.choice(kind).format(name) for kind in (_RESOURCES, holders, _ON_THE_SIDE)]
    return "\n".join([*parts, "del thing", rng.choice(_ENDINGS)])


def programs(seeds, has_torch):
    written = {name: textwrap.dedent(text).strip() for name, text in WRITTEN.items()}
    return written | {f"seed{seed}": generated(seed, has_torch) for seed in seeds}


def as_one_file(bodies, first_import, is_app):
    """One launch can then sweep over all the programs. `case` chooses one, and `root` holds their folders."""
    head = f'"""The docstring."""\n{first_import}\nimport atexit, os, signal, sys, threading, time\n'
    head += "from pathlib import Path\n"
    body = "os.makedirs(os.path.join(root, case))\nos.chdir(os.path.join(root, case))\n"
    body += "".join(f"if case == {name!r}:\n{textwrap.indent(text, '    ')}\n" for name, text in bodies.items())
    if not is_app:
        return f"{head}case, root = sys.argv[1:]\n{body}"
    task = textwrap.indent(f"case, root = cfg.case, cfg.root\n{body}", "    ")
    return f"{head}import hydra\n@hydra.main(version_base=None)\ndef main(cfg):\n{task}main()\n"
