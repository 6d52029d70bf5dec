"""The command that gathers a GPU's results, on real processes."""

import os
import sys

import pytest

from benchmarks.gpu import work_through


def python(code):
    return [sys.executable, "-c", code]


def test_pieces_run_once_and_a_failure_hides_no_other(tmp_path):
    runs = tmp_path / "runs"
    counted = f"open({str(runs)!r}, 'a').write('.');"
    commands = {
        "first": python(counted + "print('why'); raise SystemExit(1)"),
        "second": python(counted + "print('a table')"),
    }
    for _ in range(2):
        assert work_through(commands, tmp_path, 60, "# Card\n")
    assert runs.read_text() == ".."
    results = (tmp_path / "results.md").read_text()
    assert results == "# Card\n\n## first: failed\n\nwhy\n\n## second\n\na table\n"


def test_a_piece_that_runs_out_of_time_is_stopped_and_run_again(tmp_path):
    endless = python("import os, time; print(os.getpid(), flush=True); time.sleep(600)")
    assert not work_through({"long": endless}, tmp_path, 2, "")
    for pid in (tmp_path / "pieces/long.part").read_text().split():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)
    assert work_through({"long": python("print('done')")}, tmp_path, 60, "")
    assert (tmp_path / "results.md").read_text().split() == ["##", "long", "done"]
