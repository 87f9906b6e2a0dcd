defaults:
  - model: mlp
  - data: digits
  - optimizer: adamw
  - scheduler: cosine
  - task: train
  - _self_
  - site: null
  - override hydra/launcher: orchestrate_local

seed: 0

# Short for the launcher keys below, and unlike those they can be swept.
nodes: 1
tasks_per_node: auto # a rank for each GPU, or two on a machine without any

hydra:
  sweep:
    dir: outputs/${hydra.job.name}/${now:%Y-%m-%d_%H-%M-%S}
  launcher:
    nodes: ${nodes}
    tasks_per_node: ${tasks_per_node}
    gpus_per_node: auto # one for each rank
    gpu_visibility: own
    stall_kill_s: 1800
    max_num_timeout: 10
