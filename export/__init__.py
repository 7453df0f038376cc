"""Graph rewrites, quantization and the build. Needs the `export` extra."""

import platform
import sys

# The distribution installs on JetPack 6's Python for `edge`, so pip cannot enforce this.
if tuple(map(int, platform.python_version_tuple()[:2])) < (3, 14):
    print(
        f"flawgate: the host toolchain needs Python 3.14, got {platform.python_version()}; "
        "run `make install` on the host",
        file=sys.stderr,
    )
    raise SystemExit(2)
