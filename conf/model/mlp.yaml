_target_: orchestrate.reference.models.mlp
shape: ${data.shape}
classes: ${data.classes}
hidden: [256, 128, 100]
dropout: 0.0
