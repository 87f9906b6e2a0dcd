"""Jobs in a Slurm allocation that exists already: one that `hold` has got, or the user's own.

    command ── srun ──> relay ───> queue ── srun ──> keeper ──> supervisor ──> guards      on the job's first node
                                                 └─> keeper ──> node server ──> guards     on each further node

1. `granted` asks Slurm what the allocation has, and `backend` fits the jobs to that.
2. `tunnel` reaches the allocation's one `queue` through srun, so no port is open to other hosts, and the environment
   is in no file. That queue is the batch script of a hold (`holding`), or else a step that the first launch starts.
3. The queue gives each job its nodes, and has a `keeper` on each. A keeper holds the program's imports, and serves the
   next launch too if that would import the very same (`reuse`).
4. The keepers lease the GPUs, and fork the job's processes (`node_server`, `allocation`).
"""
