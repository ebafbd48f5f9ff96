import os
import signal

import pytest

from reach.dev import orphans
from reach.dev.process import Process, StartFailed, wait_all_ready
from reach.dev.supervisor import Supervisor
from support.waiting import wait_until

SLEEP = ["sleep", "60"]


def test_a_child_that_ignores_sigterm_is_killed_with_its_descendants(tmp_path):
    with Process("stubborn", ["sh", "-c", "trap '' TERM; sleep 60 & wait"], tmp_path, grace_s=0.1) as child:
        wait_until(lambda: len(orphans.get_process_tree(child.pid)) == 2)
        process_tree = orphans.get_process_tree(child.pid)
    assert not any(map(orphans.is_alive, process_tree))


def test_a_paused_child_still_stops_gracefully(tmp_path):
    with Process("paused", SLEEP, tmp_path) as child:
        child.pause()
    assert child.returncode == -signal.SIGTERM


def test_start_error_names_the_failed_child_and_quotes_only_its_current_log(tmp_path):
    waiting = Process("waiting", SLEEP, tmp_path, ready=lambda: False)
    broken = Process("broken", ["sh", "-c", "echo no such table; exit 3"], tmp_path, ready=lambda: False)
    waiting.start(wait=False)
    broken.log.write_text("an earlier start\n")
    broken.start(wait=False)
    with pytest.raises(StartFailed, match=r"(?s)broken exited with status 3.*no such table") as failure:
        wait_all_ready([waiting, broken])
    waiting.stop()
    assert "earlier" not in failure.value.message


def test_a_reused_process_id_is_not_killed(tmp_path):
    with Process("bystander", SLEEP, tmp_path) as child:
        pid_file = tmp_path / "run" / "bystander.child"
        original_content = pid_file.read_text()
        orphans.write_pid_file(pid_file, os.getpid())
        pid_file.write_text(f"{child.pid} {pid_file.read_text().split()[1]}")
        orphans.kill_recorded_processes(pid_file.parent)
        assert child.running
        pid_file.write_text(original_content)
        orphans.kill_recorded_processes(pid_file.parent)
        assert not child.running


def test_supervisor_restarts_a_crashed_child_but_not_a_killed_one(tmp_path):
    reports = []
    with (
        Process("killed", SLEEP, tmp_path) as killed,
        Process("crashed", SLEEP, tmp_path) as crashed,
        Supervisor([killed, crashed], reports.append),
    ):
        first = crashed.pid
        killed.kill()
        os.kill(first, signal.SIGKILL)
        wait_until(lambda: crashed.pid not in (None, first))
        assert not killed.running
    assert [report.split()[0] for report in reports] == ["crashed"]
