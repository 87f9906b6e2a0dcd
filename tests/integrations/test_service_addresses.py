"""A resumed training has its services' new addresses, wherever its objects had kept the old ones."""

import pytest
from service_jobs import service

PROGRAM = """
    import os, signal, sys
    import lightning, torch
    from client import ask

    ADDRESS, PORT = sys.argv[1], int(sys.argv[2])
    ATTEMPT = os.environ["ORCHESTRATE_ATTEMPT"]

    class Model(lightning.LightningModule):
        def __init__(self, url, server_port):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(1, 1)
            self.lazy_url = None

        def setup(self, stage):
            self.port = PORT

        def training_step(self, batch):
            self.lazy_url = self.lazy_url or f"tcp://{ADDRESS}/"
            kept = [self.lazy_url[6:-1], f"127.0.0.1:{self.port}"]
            served = [ask(each)["env"]["ORCHESTRATE_ATTEMPT"] for each in kept]
            print("step", self.global_step, "served by", *served)
            if self.global_step == 2 and ATTEMPT == "0":
                os.kill(os.getpid(), signal.SIGTERM)
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    for fold in range(1):  # Within a loop, a call resumes only if its hyperparameters are the same.
        torch.manual_seed(0)
        trainer = lightning.Trainer(max_steps=6, logger=False, enable_progress_bar=False, enable_checkpointing=False)
        trainer.fit(Model(ADDRESS, PORT), torch.utils.data.DataLoader(torch.arange(8.0)[:, None]))
"""


@pytest.mark.long
def test_lightning_resumes_with_the_new_address(project):
    project.copy("server.py", "client.py")
    script = ["--script", project.write("fit.py", PROGRAM)]
    first = project.run("-l", *script, *service(), "--", "${service:web}", "${service:web.port}", code=None)
    assert project.jobs()[0]["state"] == "stopped", first.err
    resumed = project.run("resume")
    steps = [line for line in resumed.out.splitlines() if "served by" in line]
    assert steps == [f"[rank 0] step {step} served by 1 1" for step in range(3, 6)]
