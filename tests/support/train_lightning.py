"""Train a tiny regression with the real Lightning, optionally ruining its weights at a step."""

import argparse
import math
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader, TensorDataset

RATE = 0.005


class Regression(lightning.LightningModule):
    def __init__(self, options):
        super().__init__()
        self.options, self.layer = options, torch.nn.Linear(8, 1)

    def training_step(self, batch):
        while self.global_step == self.options.hold_after and not self.options.until.exists():
            time.sleep(0.05)
        is_cut = self.optimizers().param_groups[0]["lr"] < RATE
        if self.global_step == self.options.nan_step and not is_cut:
            self.layer.weight.data.fill_(float("nan"))
        loss = self._loss(batch) * (math.nan if self.global_step == self.options.bad_step else 1)
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self._loss(batch), on_step=True, on_epoch=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=RATE)

    def _loss(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch[0]).squeeze(1), batch[1])


def loader(count):
    inputs = torch.randn(count, 8)
    return DataLoader(TensorDataset(inputs, inputs.sum(1) + torch.randn(count)), batch_size=64)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output-dir", required=True)
    parser.add_argument("--logger", choices=("tensorboard", "csv"), required=True)
    parser.add_argument("--nan-step", type=int)
    parser.add_argument("--bad-step", type=int, help="the step after it has a NaN loss")
    parser.add_argument("--hold-after", type=int)
    parser.add_argument("--until", type=Path)
    parser.add_argument("--save-last-in", help="a folder that gets only last.ckpt")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    only_last = ModelCheckpoint(options.save_last_in, "last", enable_version_counter=False)
    lightning.Trainer(
        callbacks=[only_last] if options.save_last_in else [],
        logger=(CSVLogger if options.logger == "csv" else TensorBoardLogger)(options.output_dir),
        max_epochs=4,
        accelerator="cpu",
        enable_progress_bar=False,
    ).fit(Regression(options), loader(64 * 120), loader(640))


if __name__ == "__main__":
    main()
