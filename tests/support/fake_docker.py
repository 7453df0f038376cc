"""A fake `docker` for the archive and its install script, which logs its calls.

`run` starts the image's own command as the image's user, so it works only inside that image.
"""

import json
import os
import shlex
import sys
from pathlib import Path

arguments = sys.argv[1:]
with Path(os.environ["CALLS"]).open("a") as log:
    print("docker", shlex.join(arguments), file=log)
match arguments:
    case ["image", "inspect", "--", name]:
        if name == "absent":
            sys.exit("Error: No such image")
        labels = {"flawgate.jetpack": "6"}
        metadata = {"Id": "sha256:" + "ab" * 32, "Config": {"Labels": labels}}
        print(json.dumps([metadata | {"Architecture": "amd64" if name == "x86" else "arm64"}]))
    case ["save", "--output", path, _]:
        Path(path).write_text("layers")
    case ["info", *_]:
        print(os.environ.get("RUNTIMES", '{"nvidia":{},"runc":{}}'))
    case ["run", *rest]:
        command = rest[rest.index(f"localhost/flawgate:{'ab' * 6}") + 1 :]
        os.setgid(10001)
        os.setuid(10001)
        os.execv("/opt/flawgate/bin/flawgate-edge", ["flawgate-edge", *command])
