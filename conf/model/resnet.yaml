_target_: orchestrate.reference.models.resnet
shape: ${data.shape}
classes: ${data.classes}
channels: [16, 32, 64]
