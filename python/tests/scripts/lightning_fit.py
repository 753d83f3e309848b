"""Lightning with DeviceStatsMonitor ("monitor"), or finding a batch under a cap ("tuner")."""

import csv
import sys

import lightning as L
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.batch_size = 4
        self.net = torch.nn.Sequential(
            torch.nn.Linear(16, 8192), torch.nn.GELU(), torch.nn.Linear(8192, 16)
        )

    def training_step(self, batch, index):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(2048, 512, 16), batch_size=self.batch_size)


L.seed_everything(0)
logger = CSVLogger("logs")
monitor = sys.argv[1] == "monitor"
trainer = L.Trainer(
    accelerator="cuda",
    devices=1,
    max_steps=10,
    logger=logger,
    log_every_n_steps=1,
    enable_progress_bar=False,
    callbacks=[DeviceStatsMonitor()] if monitor else [],
)
model = Model()
if not monitor:
    torch.cuda.set_per_process_memory_fraction(
        (4 << 30) / torch.cuda.get_device_properties(0).total_memory
    )
    print("~ batch:", Tuner(trainer).scale_batch_size(model))
trainer.fit(model)
if monitor:
    with open(f"{logger.log_dir}/metrics.csv") as file:
        print(
            "> statistics logged:",
            sum("on_train_batch_end" in name for name in next(csv.reader(file))),
        )
