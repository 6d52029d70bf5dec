"""`proxygen report`"""

from dataclasses import dataclass

from proxygen.commands import stage
from proxygen.reports.page import render
from proxygen.settings.data import Report
from proxygen.store import files
from proxygen.store.folder import Folder


@dataclass(frozen=True)
class Reported:
    path: str

    def __str__(self) -> str:
        return self.path


@stage(Report)
def report(settings: Report) -> Reported:
    folder, path = Folder.open(settings.dir), settings.dir / "report.html"
    page = render(folder).encode(errors="backslashreplace")
    with folder.lock():
        files.write_if_changed(path, page)
    return Reported(str(path))
