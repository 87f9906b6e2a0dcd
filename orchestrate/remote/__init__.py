"""`--on HOST`: the same command, run on another host. ssh runs the command, and rsync moves the files.

A launch, step by step:

1. `launching` rewrites the request with the host's paths, and `project` lists the project's files with their checksums.
2. `session` runs `orchestrate --from-laptop=VERSION` over ssh, and writes an order (`messages`) to its input.
3. On the host, `host` reads the order. `receiving` names the files that differ, the laptop sends these with `rsync`,
   and `receiving` puts them in place, under a lock that is held until the launch has its snapshot.
4. The same process then launches, as if the command had been typed there. Its output is ssh's output, and Ctrl-C is a
   `kill` over the shared connection.
5. It reports its run, of which the laptop keeps a copy (`copies`). By that, `subcommands` later finds the host.

`host`, `host_output` and `receiving` run on the host, and the rest on the laptop.
"""
