"""Runs first in a process that ranks will be forked from: imports once what each of them would import."""

import dataclasses
import functools
import gc
import importlib
import os
import re
import sys

from orchestrate.backends.protocol import WarmStart
from orchestrate.job.patches import python_hooks
from orchestrate.job.rank import program as programs
from orchestrate.job.rank import warm
from orchestrate.job.view import patches
from orchestrate.job.view.choices import Choices
from orchestrate.job.view.snapshot import Snapshot
from orchestrate.job.warm import scout, template
from orchestrate.util import file_descriptors, patching, procfs, system

_ALWAYS = ("encodings.idna", "orchestrate.integrations.interface", "orchestrate.checks.interface")
_WITH_TORCH = ("orchestrate.workers.context", "orchestrate.checks.rank.hooks")
_MANY_JOBS = 8


def preload(wanted: WarmStart | None) -> None:
    """The process may start anew from here, so it must not have read its input yet. At a failure, ranks start cold."""
    gc.disable()
    patching.attempt("warm starts", functools.partial(_import, wanted))
    sys.path_importer_cache.clear()  # A rank that did so would copy each page that the listings lie on.
    gc.freeze()  # A collection in a rank would touch, and so copy, all these pages.
    gc.enable()


def prepare_for(jobs: int) -> None:
    """Each job is a dozen forks of this process. Making those cheaper costs about what it saves for a few jobs."""
    if jobs >= _MANY_JOBS and "torch" in sys.modules:
        procfs.use_huge_pages()


def forecast(wanted: WarmStart) -> str | None:
    """Say why the program will start cold. This process must not have imported any of it."""
    if reason := _customization():
        return reason
    return template.forecast(_opening(wanted), wanted.variables)


def would_import_the_same(wanted: WarmStart, variables: dict[str, str]) -> bool:
    """Return whether another program, which begins with these variables, can start warm from this process."""
    made = warm.preloaded()
    return bool(made and made.has_torch and template.fits(made, _opening(wanted), variables, wanted.variables))


def _import(wanted: WarmStart | None) -> None:
    if reason := _customization():
        warm.note_no_preload(reason)
        return
    open_before = file_descriptors.of_the_program()
    for module in _ALWAYS:
        importlib.import_module(module)
    if wanted is None or wanted.has_use_for_config():
        importlib.import_module("orchestrate.job.rank.hydra_job").warm_up()
    if wanted:
        made = template.build(_opening(wanted), wanted.variables)
        if made.has_torch:
            for module in _WITH_TORCH:
                importlib.import_module(module)
        python_hooks.skip_finalizers_at_exit()  # To unregister torch's operators takes 50 ms.
        warm.note_preload(made, file_descriptors.of_the_program() - open_before)


def _customization() -> str | None:
    """Code of the user's that runs at Python's start must run in each rank, and not once for all."""
    for name in ("sitecustomize", "usercustomize"):
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and os.path.dirname(file) != os.path.dirname(os.__file__):
            return f"{file} runs as Python starts"
    return None


def _opening(wanted: WarmStart) -> scout.Opening:
    # An argument that refers to a config's value gets one that most parsers take.
    arguments = [re.sub(r"\$\{.*\}", "1", argument) for argument in wanted.program.argv]
    program = dataclasses.replace(wanted.program, argv=arguments)

    def prepare() -> None:
        if wanted.copies:
            patches.install(Choices(Snapshot(wanted.copies, left_out=str(system.installed_package())), guard=""))
        os.chdir(program.cwd)
        programs.prepare(program)

    return scout.Opening(
        f"{program.target} {wanted.task}", prepare, functools.partial(programs.execute_opening, program, wanted.task)
    )
