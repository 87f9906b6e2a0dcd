_target_: orchestrate.training.models.resnet
shape: ${data.shape}
classes: ${data.classes}
channels: [16, 32, 64]
