"""The five reference systems, by the names that `flawgate train` takes."""

from zoo.models.distilled import Distilled
from zoo.models.resnest import Resnest
from zoo.models.yolo11_dynamic import Yolo11Dynamic
from zoo.models.yolov8_vsc import Yolov8Vsc
from zoo.models.yolox import Yolox
from zoo.tasks.training_task import TrainingTask

_ALL: tuple[type[TrainingTask], ...] = (Yolo11Dynamic, Yolov8Vsc, Yolox, Resnest, Distilled)
SYSTEMS = {system.name: system for system in _ALL}
