"""`python -m zoo.train_demo WORK OUT.onnx`: `simulate`, then `train` with the demo's flags."""

import argparse
import logging
from pathlib import Path

from calib.synthetic.dataset import SimulationOptions, write_dataset
from zoo.training.options import TrainOptions
from zoo.training.train import train_model

DATA_SEED = 1000  # the demo and the tests use other seeds, so their tablets are unseen
FLAGS = {"size": (256, 256), "width": 0.125, "optimizer": "adamw", "lr": 0.003, "augment": "light"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="directory for the simulated images")
    parser.add_argument("output", type=Path)
    parser.add_argument("--images", type=int, default=6000)
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    data = arguments.work / "tablets"
    if not data.exists():
        counts = {"train": arguments.images, "val": 300}
        write_dataset(data, SimulationOptions(counts, seed=DATA_SEED))
    flags = FLAGS | {"epochs": arguments.epochs}
    train_model(TrainOptions("yolo11-dynamic", [data], arguments.output, flags, scratch=True))


if __name__ == "__main__":
    main()
