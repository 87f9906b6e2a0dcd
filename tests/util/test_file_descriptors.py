import os

from orchestrate.util import file_descriptors


def test_a_memory_file_needs_nothing_that_condas_python_lacks(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(file_descriptors.memory_file(), "r+b", buffering=0) as file:
        file.write(b"shared")
        assert os.pread(file.fileno(), 6, 0) == b"shared"
        assert not os.get_inheritable(file.fileno())
