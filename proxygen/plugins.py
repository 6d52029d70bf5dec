"""A user's own Python, named on the command line as `file.py:name`."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from proxygen.errors import Refused


@contextmanager
def users_code(path: Path, name: str) -> Iterator[Any]:
    """Run the file and give what it defines as `name`. An error in the block is the file's."""
    if not path.is_file():
        raise Refused(f"{path} does not exist. Check the path.")
    spec = importlib.util.spec_from_file_location(f"proxygen_plugin_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # As when it runs as a script, the file can import the code beside it.
    sys.path.insert(0, str(path.resolve().parent))
    try:
        with redirect_stdout(sys.stderr):
            spec.loader.exec_module(module)
            yield getattr(module, name)
    except Exception as error:
        raise Refused(f"{path}:{name} failed: {error!r}") from error
