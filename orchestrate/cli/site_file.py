"""The text of a site file, from what Slurm has said. These functions are pure."""

import json
import textwrap

from orchestrate.backends.slurm import scheduler
from orchestrate.backends.slurm.site import Association, NodeKind, Partition, Site
from orchestrate.util.configs import literal
from orchestrate.util.words import plain

_USUAL_MINUTES = 60


def text(site: Site, name: str) -> str:
    """What Slurm could not tell is marked TODO."""
    usable = [each for each in site.partitions if site.associations is None or _accounts(site, each)]
    chosen = max(usable, key=lambda each: (each.gpus > 0, each.is_default, each.gpus), default=None)
    sections = [
        ["# @package hydra.launcher", *_comment(f"Settings for the cluster {site.name}. Launch with -g site={name}.")],
        _partition(usable, chosen),
        _account(site, chosen),
        _resources(chosen),
        _time(site, chosen),
        [*_comment("TODO: Slurm cannot tell which lines a job needs before it starts."), "# setup: [module load cuda]"],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _comment(text: str) -> list[str]:
    return textwrap.wrap(plain(text), 110, initial_indent="# ", subsequent_indent="#     ")


def _setting(key: str, value: str) -> str:
    return f"{key}: {json.dumps(literal(value))}"


def _partition(usable: list[Partition], chosen: Partition | None) -> list[str]:
    if chosen is None:
        return [*_comment("TODO: Slurm lists no partition that is up and open to you."), "# partition: NAME"]
    lines = _comment("The partitions that you may use:")
    for each in usable:
        facts = [" and ".join(map(_described, each.nodes)) or "no nodes", _limit(each.limit)]
        if each.can_be_preempted:
            facts.append("jobs can be preempted")
        lines += _comment(f"  {each.name}: {'; '.join(facts)}")
    return [*lines, _setting("partition", chosen.name)]


def _described(kind: NodeKind) -> str:
    gpus = " ".join(filter(None, [str(kind.gpus), kind.gpu_type, "GPU(s)"]))
    features = f" (constraint: {kind.features})" if kind.features else ""
    return f"{kind.count} node(s) with {gpus}, {kind.cores} cores and {kind.memory_gb} GB{features}"


def _limit(limit: str) -> str:
    return f"up to {limit}" if scheduler.parse_minutes(limit) else "no time limit"


def _accounts(site: Site, partition: Partition) -> list[Association]:
    """Return the user's associations that hold there, the default account's first."""
    found = [each for each in site.associations or [] if each.partition in ("", partition.name)]
    admitted = [each for each in found if partition.admits(each.account)]
    if not site.associations:  # The site keeps accounts, and does not insist on them.
        return [Association("", "", [], "", {})]
    return sorted(admitted, key=lambda each: each.account != site.default_account)


def _account(site: Site, chosen: Partition | None) -> list[str]:
    if not site.associations or chosen is None:
        why = "Slurm's accounting does not answer" if site.associations is None else "Slurm lists no account of yours"
        return [*_comment(f"TODO: {why}. If your site needs these, fill them in."), "# account: NAME", "# qos: NAME"]
    first, *others = _accounts(site, chosen)
    lines = _comment(f"Your other accounts: {', '.join(each.account for each in others)}") if others else []
    if first.limits:
        lines += _comment(f"This account's limits: {_limits(first.limits)}")
    lines.append(_setting("account", first.account))
    if first.qos:
        lines += _comment("The qualities of service that you may ask for:")
    for name in first.qos:
        lines += _comment(f"  {name}: {_limits(site.qos_limits.get(name, {})) or 'no limits of its own'}")
    if _must_name_qos(first):
        lines.append(_setting("qos", _qos(first)))
    elif first.qos:
        lines.append("# " + _setting("qos", _qos(first)))
    return lines


def _must_name_qos(account: Association) -> bool:
    """A job that names none gets the account's default, or else `normal`, which the account may lack."""
    return bool(account.qos) and not account.default_qos and "normal" not in account.qos


def _qos(account: Association) -> str:
    if _must_name_qos(account):
        return account.qos[0]
    return account.default_qos or "normal"


def _limits(limits: dict[str, str]) -> str:
    return ", ".join(f"{what}: {value}" for what, value in limits.items())


def _resources(chosen: Partition | None) -> list[str]:
    with_gpus = [kind for kind in chosen.nodes if kind.gpus] if chosen else []
    if not with_gpus:
        return [*_comment("TODO: Slurm shows no GPU there, so jobs will run on the CPU."), "gpus_per_node: 0"]
    cores = min(kind.cores // kind.gpus for kind in with_gpus)
    memory_gb = min(kind.memory_gb // kind.gpus for kind in with_gpus)
    return [
        *_comment("Each rank gets one GPU, and that GPU's share of its node's cores."),
        "gpus_per_node: auto",
        f"cpus_per_task: {max(1, cores)}",
        *_comment(f"Memory on each node. A GPU's share is {memory_gb} GB. Without this, the site's default holds."),
        f"# mem_gb: {memory_gb}",
    ]


def _time(site: Site, chosen: Partition | None) -> list[str]:
    if chosen is None:
        return []
    limits = [chosen.limit]
    for account in _accounts(site, chosen)[:1]:
        limits += [account.limits.get("time", ""), site.qos_limits.get(_qos(account), {}).get("time", "")]
    longest = min(filter(None, map(scheduler.parse_minutes, limits)), default=None)
    most = f"at most {longest}" if longest else "and Slurm names no upper limit"
    lines = _comment(f"A job's time limit in minutes: by default {_USUAL_MINUTES}, {most}.")
    if longest and longest < _USUAL_MINUTES:
        lines.append(f"timeout_min: {longest}")
    else:
        lines.append(f"# timeout_min: {min(longest or 720, 720)}")
    if site.kill_wait_s:
        lines += _comment(f"At a preemption or a cancel, this site gives a job {site.kill_wait_s} to save.")
    return lines
