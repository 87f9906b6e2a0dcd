_target_: orchestrate.reference.models.cnn
shape: ${data.shape}
classes: ${data.classes}
channels: [32, 64]
hidden: 256
dropout: 0.25
