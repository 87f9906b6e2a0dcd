# Any dataset of (input, class) pairs: data=custom data.train._target_=my.Data data.val._target_=my.Data
train:
  _target_: ???
val:
  _target_: ???
shape: ??? # of one input, such as [3, 32, 32]; only the built-in models need these two
classes: ???
batch_size: 64
workers: auto
balanced: false
