"""With this directory on PYTHONPATH, a process sees a Jetson with the fake GPU."""

import platform

platform.release = lambda: "5.15.148-tegra"
