"""Runs in the supervisor: the address at which a job's ranks reach its first node."""

import socket

import psutil

from orchestrate.runs.records import Job


def of_first_node(job: Job) -> str:
    """`hydra.launcher.master_addr` names a network interface, or is a text in which `HOST` stands for the node."""
    if job.size.nodes == 1:
        return "127.0.0.1"
    if not (chosen := job.settings.master_addr):
        return socket.gethostname()
    for address in psutil.net_if_addrs().get(chosen, []):
        if address.family == socket.AF_INET:
            return address.address
    return chosen.replace("HOST", socket.gethostname().partition(".")[0])
