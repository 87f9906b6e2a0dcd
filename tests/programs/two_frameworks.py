"""Trains once with an interruption in the first attempt, and once without, and says whether both end the same."""

import os
import signal
import sys

import torch


def interrupt(step, folder):
    if (step, folder, os.environ["ORCHESTRATE_ATTEMPT"]) == (5, "resumed", "0"):
        os.kill(os.getpid(), signal.SIGTERM)


def with_lightning(folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 1))

        def training_step(self, batch):
            print(folder, "step", self.global_step)
            interrupt(self.global_step, folder)
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    lightning.seed_everything(0)
    module, rows = Module(), torch.utils.data.DataLoader(torch.randn(8, 3), 2, shuffle=True)
    lightning.Trainer(max_epochs=3, default_root_dir=folder, enable_progress_bar=False).fit(module, rows)
    return module


def with_trainer(folder):
    import transformers

    class Interrupt(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            print(folder, "step", state.global_step)
            interrupt(state.global_step, folder)

    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, **sizes))
    rows = [{"pixel_values": torch.randn(3, 16, 16), "labels": index % 2} for index in range(32)]
    arguments = transformers.TrainingArguments(
        folder, max_steps=12, use_cpu=True, save_strategy="no", disable_tqdm=True
    )
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Interrupt()]).train()
    return model


train = {"lightning": with_lightning, "trainer": with_trainer}[sys.argv[1]]
resumed = train("resumed")
unbroken = train("unbroken")
print("equal:", all(map(torch.equal, resumed.parameters(), unbroken.parameters())))
