folder: /usr/share/datasets/fashion-mnist # Debian's dataset-fashion-mnist
train:
  _target_: orchestrate.reference.data.fashion_mnist
  folder: ${data.folder}
  train: true
  shift: 0 # random augmentation, in pixels
val:
  _target_: orchestrate.reference.data.fashion_mnist
  folder: ${data.folder}
  train: false
shape: [1, 28, 28]
classes: 10
batch_size: 256 # over all ranks
workers: auto # loader workers for each rank
balanced: false # draw every class equally often
