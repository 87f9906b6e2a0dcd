# @package hydra.launcher
# Copy this for your cluster, and launch with -g site=NAME.
partition: gpu
account: my-lab
qos: normal
constraint: a100
cpus_per_task: 8
mem_gb: 64
timeout_min: 720
setup:
  - module load cuda
