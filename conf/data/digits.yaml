train:
  _target_: orchestrate.reference.data.digits
  train: true
  shift: 0 # random augmentation, in pixels
val:
  _target_: orchestrate.reference.data.digits
  train: false
shape: [1, 8, 8]
classes: 10
batch_size: 64 # over all ranks
workers: auto # loader workers for each rank
balanced: false # draw every class equally often
