"""Train each system until its first checkpoint, and print the settings and tensor shapes as JSON.

The argument is a YOLO dataset. Each command is forked from this process, so that torch is imported
once and not four times.
"""

import json
import multiprocessing
import runpy
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch

import zoo.train_demo

SMALL_RUN = "--data work/tablets --scratch --size 64 --epochs 1 -o model.onnx"
COMMANDS = {
    "yolo11-dynamic": "zoo.train_demo work model.onnx --images 10 --epochs 1",
    "yolov8-vsc": f"flawgate train yolov8-vsc {SMALL_RUN}",
    "yolox": f"flawgate train yolox --width 0.125 {SMALL_RUN}",
    "resnest": f"flawgate train resnest --backbone resnest14d {SMALL_RUN}",
}


def run_command(command):
    sys.argv, sys.stdout = command.split(), sys.stderr
    if sys.argv[0] == "flawgate":
        runpy.run_path(str(Path(sys.executable).with_name("flawgate")), run_name="__main__")
    else:
        del sys.modules[zoo.train_demo.__name__]  # runpy warns about a module that is imported
        runpy.run_module(sys.argv[0], run_name="__main__")


def describe_checkpoint(path):
    checkpoint = torch.load(path, weights_only=True)
    shapes = {
        network: {key: list(tensor.shape) for key, tensor in state_dict.items()}
        for network, state_dict in checkpoint["networks"].items()
    }
    return {"run": json.loads(checkpoint["progress"])["run"], "shapes": shapes}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        # Ten images in each split. `train_demo` simulates none if `work/tablets` exists.
        surplus_files = shutil.ignore_patterns("[1-9]?.*")
        shutil.copytree(sys.argv[1], Path(directory, "work/tablets"), ignore=surplus_files)
        with chdir(directory):
            for system, command in COMMANDS.items():
                context = multiprocessing.get_context("fork")
                process = context.Process(target=run_command, args=[command])
                process.start()
                while process.is_alive() and not Path("model.ckpt").exists():
                    process.join(0.02)
                process.terminate()  # the ONNX export would take longer than the training
                process.join()
                Path("model.ckpt").rename(f"{system}.ckpt")
            print(json.dumps({name: describe_checkpoint(f"{name}.ckpt") for name in COMMANDS}))
