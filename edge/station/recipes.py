"""Recipe changes. A recipe is one bundle for each station, which the PLC selects by number."""

import logging
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from edge.core.errors import CheckError, InputError
from edge.plc.snapshot import RecipeState
from edge.station.camera_pipeline import POLL_INTERVAL_S, CameraPipeline

log = logging.getLogger(__name__)


class Recipes:
    """Tracks the recipe that is `requested`, `loaded` in the pipelines, and `active` (or 0)."""

    def __init__(self, bundles: Mapping[int, Sequence[Path]]) -> None:
        self.bundles = bundles
        self.loaded = 1
        # After a restart, only the PLC knows which of several products is on the line.
        self.active = 1 if len(bundles) == 1 else 0
        self.state = RecipeState.DONE
        self.requested = self.active

    def select(self, number: int, pipelines: Sequence[CameraPipeline]) -> None:
        """Start loading recipe `number` in the background, since an engine build takes minutes."""
        self.requested, self.active, self.state = number, 0, RecipeState.LOADING
        threading.Thread(target=self._load_recipe, args=(number, pipelines), daemon=True).start()

    def _load_recipe(self, number: int, pipelines: Sequence[CameraPipeline]) -> None:
        try:
            if number != self.loaded:
                with ExitStack() as stack:
                    reloaders = [
                        stack.enter_context(closing(pipeline.create_reloader(bundle)))
                        for pipeline, bundle in zip(pipelines, self.bundles[number], strict=True)
                    ]
                    stack.pop_all()
                self.loaded = number
                for pipeline, reloader in zip(pipelines, reloaders, strict=True):
                    pipeline.queue_reloader(reloader)
                # The checksum must be the new recipe's by the time that the PLC reads "done".
                while any(pipeline.is_switching for pipeline in pipelines):
                    time.sleep(POLL_INTERVAL_S)
            self.active = number
            log.info("recipe %d is active", number)
        except (InputError, CheckError, OSError) as error:
            log.error("recipe %d cannot be loaded: %s", number, error)
        finally:
            self.state = RecipeState.DONE if self.active else RecipeState.FAILED
