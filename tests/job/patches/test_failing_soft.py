"""A patch that cannot be applied, or that is turned off, costs its own feature and never the job."""

import re

import pytest
from harness import ROOT

from orchestrate.runs.settings import PATCHES

TRAINS = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = sum(torch.utils.data.DataLoader([1, 2], num_workers=1, multiprocessing_context=None))
    dist.all_reduce(total)
    print(int(total), torch.utils.data.DataLoader.__iter__.__code__.co_filename == torch.utils.data.dataloader.__file__)
    dist.barrier()
    dist.destroy_process_group()  # Without our patch, gloo's threads may abort a process that ends before they do.
"""
# Each stands for a release of a library in which the name has moved. The library itself must go on working.
MOVED = [
    "torch.distributed.rendezvous:_create_c10d_store",
    "torch.distributed.distributed_c10d:_new_process_group_helper",
    "torch.utils.data._utils.signal_handling:_error_if_any_worker_fails",
    "hydra._internal.config_loader_impl:_parse_overrides_and_create_caching_repo",
    "omegaconf.base:parse",
]
RENAMES = """
    import importlib.machinery, os, re, sys
    moved = dict(each.split(":") for each in os.environ["MOVED"].split())
    def get_code(self, module, original=importlib.machinery.SourceFileLoader.get_code):
        if module not in moved:
            return original(self, module)
        name = moved[module]
        text = re.sub(rf"\\b{name}\\b", "renamed", self.get_source(module))
        text = re.sub(r"(?m)^(from .*|    )\\brenamed(,?)$", rf"\\1{name} as renamed\\2", text)
        return compile(text, self.path, "exec")
    importlib.machinery.SourceFileLoader.get_code = get_code
"""


@pytest.mark.slow
def test_a_job_runs_with_one_warning_for_each_name_that_has_moved(project):
    project.write("site/sitecustomize.py", RENAMES)
    env = {"PYTHONPATH": "site", "MOVED": " ".join(MOVED)}
    done = project.run("-l", "-n2", "--script", project.write("train.py", TRAINS), env=env)
    assert sorted(done.out.splitlines()) == ["[rank 0] 6 True", "[rank 1] 6 True"]
    warned = re.findall(r"(?m)^(\[rank \d\] )?warning: this job runs without", done.err)
    assert sorted(warned) == ["", "", *["[rank 0] "] * 3, *["[rank 1] "] * 3]


@pytest.mark.slow
def test_a_job_runs_with_every_patch_turned_off(project):
    off = f"hydra.launcher.patches_off=[{','.join(PATCHES)}]"
    done = project.run("-l", "-n2", "--script", project.write("train.py", TRAINS), off)
    assert sorted(done.out.splitlines()) == ["[rank 0] 6 True", "[rank 1] 6 True"]
    assert "warning" not in done.err


def test_an_unknown_patch_is_refused(project):
    assert "The patches are batches," in project.refused("-l", "hydra.launcher.patches_off=[worker]")


def test_the_manual_the_key_and_the_code_name_the_same_patches():
    table = (ROOT / "docs/reference/architecture.md").read_text().partition("\n## Patches\n")[2].partition("\n## ")[0]
    assert set(re.findall(r"(?m)\| `(\w+)` \|$", table)) == set(PATCHES)
    code = "".join(path.read_text() for path in (ROOT / "orchestrate").rglob("*.py") if path.name != "settings.py")
    assert [name for name in PATCHES if not re.search(rf'(is_on\(|, )"{name}"\)|"{name}" not in', code)] == []
