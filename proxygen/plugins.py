"""A user's own Python, named on the command line as `file.py:name`.

As a script would, it imports the code beside it. But two of them may each have a `model.py`, so
those modules are the plug-in's alone, and are in `sys.modules` only while it imports.
"""

import builtins
import importlib.util
import itertools
import os
import re
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from proxygen.errors import Refused
from proxygen.store import files
from proxygen.urls import is_remote

_LIBRARIES = [
    Path(each).resolve()
    for each in [
        *site.getsitepackages(),
        site.getusersitepackages(),
        sysconfig.get_path("stdlib"),
        str(Path(__file__).parent),
    ]
]
_IMPORT = re.compile(rb"^[ \t]+(?:from|import)[ \t]+([\w.]+)", re.MULTILINE)
_numbers = itertools.count()
_running: list["Plugin"] = []


class Plugin:
    def __init__(self, path: Path) -> None:
        if is_remote(path):
            raise Refused(f"{path} is code, which proxygen runs only from this machine. Fetch it.")
        if not path.is_file():
            raise Refused(f"{path} does not exist. Check the path.")
        self.path, self._file = path, path.resolve()
        self._prefix = f"proxygen_plugin_{next(_numbers)}"
        self._folders = [str(self._file.parent)]  # and any that it adds to `sys.path`
        self._modules: dict[str, ModuleType] = {}
        self._read: set[Path] = set()
        self._builtins = vars(builtins) | {"__import__": self._import}

    def __deepcopy__(self, memo: object) -> "Plugin":
        return self

    @contextmanager
    def defined(self, name: str) -> Iterator[Any]:
        """Run the file and give what it defines as `name`. An error in the block is the file's."""
        loader = _Loader(self._prefix, str(self._file), self._builtins)
        # typeshed asks for `load_module`, which Python 3.15 has removed.
        spec = importlib.util.spec_from_file_location(self._prefix, self._file, loader=loader)  # type: ignore[arg-type]
        assert spec
        module = sys.modules[self._prefix] = importlib.util.module_from_spec(spec)
        try:
            with self._importing(), redirect_stdout(sys.stderr):
                loader.exec_module(module)
                yield getattr(module, name)
        except Exception as error:
            raise self.failure(name, error) from error

    def failure(self, name: str, error: Exception) -> Refused:
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if _is_users(Path(each.filename)) and each.line]
        where = f" in {own[-1].filename}, line {own[-1].lineno}" if own else ""
        return Refused(f"{self.path}:{name} failed{where}: {type(error).__name__}: {error}")

    def neighbours(self) -> list[str]:
        """The checksums of the code and data that it has read, or would import in a function."""
        found, pending = set[Path](), list(self._read)
        while pending:
            if (path := pending.pop()) in found or not path.is_file():
                continue
            found.add(path)
            for name in _IMPORT.findall(path.read_bytes()) if path.suffix == ".py" else ():
                bases = [path.parent] if name.startswith(b".") else map(Path, self._folders)
                for base in (base.joinpath(*name.decode().split(".")) for base in bases):
                    pending += filter(_is_users, [base.with_suffix(".py"), *base.glob("*.py")])
        return sorted(map(files.file_sha256, found - {self._file}))

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        """As a finder of `sys.meta_path`: takes the modules that only this plug-in can see."""
        top, added = name.partition(".")[0], self._added_folders()
        if _running[-1] is not self or (path is not None and top not in self._modules):
            return None
        spec = PathFinder.find_spec(name, path)
        places = [spec.origin] if spec and spec.origin else spec and spec.submodule_search_locations
        place = Path(next(iter(places or []), "/")).resolve()
        if not spec or not _is_users(place) or not (path or any(map(place.is_relative_to, added))):
            return None
        if not spec.origin and any(
            each.find_spec(name, path)
            for each in sys.meta_path[sys.meta_path.index(PathFinder) + 1 :]
        ):
            return None  # a mere folder, named as a package that is installed for editing
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, str(spec.origin), self._builtins)
        self._modules[name] = ModuleType(name)  # until the import has made it
        return spec

    def _added_folders(self) -> list[Path]:
        added = [*self._folders, *(each for each in sys.path if each not in self._path_before)]
        return [Path(each).resolve() for each in added]

    @contextmanager
    def _importing(self) -> Iterator[None]:
        if self in _running:
            yield
            return
        self._path_before = list(sys.path)
        own = self._own_names()
        hidden = {
            name: sys.modules.pop(name)
            for name in list(sys.modules)
            if name.partition(".")[0] in own
        }
        sys.modules.update(self._modules)
        sys.path[:0] = self._folders
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        importlib.invalidate_caches()
        _running.append(self)
        try:
            yield
        finally:
            _running.pop()
            sys.meta_path.remove(self)
            self._folders = list(dict.fromkeys(map(str, self._added_folders())))
            # What it added for installed libraries must outlast it.
            kept = [each for each in sys.path if not _is_users(Path(each).resolve())]
            sys.path[:] = dict.fromkeys([*self._path_before, *kept])
            self._modules = {
                name: sys.modules.pop(name) for name in self._modules if name in sys.modules
            }
            for name, module in self._modules.items():
                # torch.compile finds a function's globals by this name.
                module.__name__ = f"{self._prefix}_{name}"
                sys.modules[module.__name__] = module
            sys.modules.update(hidden)

    def _own_names(self) -> set[str]:
        """Those under which it must not get what this process has imported already."""
        paths = [each for folder in self._folders for each in Path(folder).glob("*")]
        beside = {
            path.stem
            for path in filter(_is_users, paths)
            if path.suffix == ".py" or (path / "__init__.py").is_file()
        }
        shared = {*sys.stdlib_module_names, "__main__", "torch", "numpy", "proxygen"}
        return (beside | {name.partition(".")[0] for name in self._modules}) - shared

    def _import(self, name: str, *arguments: Any, **keywords: Any) -> ModuleType:
        """Its modules' `import`, which may run long after they were loaded."""
        loaded = getattr(sys.modules.get(name), "__file__", None)
        if self in _running or (
            loaded and name not in self._modules and not _is_users(Path(loaded))
        ):
            return builtins.__import__(name, *arguments, **keywords)
        with self._importing():
            return builtins.__import__(name, *arguments, **keywords)

    def _note(self, path: Path) -> None:
        for root in [*self._added_folders(), Path.cwd()]:
            if path.is_relative_to(root) and _is_users(path):
                parts = path.relative_to(root).parts
                if not any(part.startswith((".", "__pycache__")) for part in parts):
                    self._read.add(path)


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, own_builtins: dict[str, Any]) -> None:
        super().__init__(name, path)
        self._builtins = own_builtins

    def get_code(self, fullname: str) -> CodeType:
        # Cached bytecode would hide an edit that keeps a file's size within a second.
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)


def _is_users(path: Path) -> bool:
    return not any(map(path.is_relative_to, _LIBRARIES))


def _note_reads(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _running:
        path, _, flags = arguments
        if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR):
            _running[-1]._note(Path(os.fsdecode(path)).resolve())


sys.addaudithook(_note_reads)
