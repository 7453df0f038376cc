"""Reference models and their training. Needs the `train` extra."""

import os

# Read at import time. They disable analytics, update checks and automatic pip installs.
os.environ["YOLO_OFFLINE"] = "true"
os.environ["YOLO_AUTOINSTALL"] = "false"
os.environ["YOLO_VERBOSE"] = "false"  # Ultralytics logs to stdout, which `--json` uses
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# The hub's HTTP client raises OverflowError for a timeout of more than 24 days.
if float(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"
