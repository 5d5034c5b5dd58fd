"""Lightning, compressed by one callback. If it is stopped, it resumes with its residuals.

thinwire run -n 2 examples/with_lightning.py
"""

import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from thinwire.adapters.lightning import Compression


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 4))

    def training_step(self, inputs):
        loss = nn.functional.cross_entropy(self.net(inputs), inputs[:, :4].argmax(dim=1))
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


lightning.seed_everything(0)
compression = Compression("dgc:density=0.01")
trainer = lightning.Trainer(
    strategy="ddp",
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    max_epochs=3,
    callbacks=[compression, ModelCheckpoint("runs/lightning", save_last=True)],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Classifier(), DataLoader(torch.randn(12800, 64), batch_size=64), ckpt_path="last")

if trainer.is_global_zero and compression.wire:
    loss, ratio = trainer.callback_metrics["loss"], compression.wire.stats().ratio
    print(f"loss {loss:.4f}, {ratio:.0f}× fewer bytes")
