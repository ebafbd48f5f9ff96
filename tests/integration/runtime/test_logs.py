import subprocess
import sys

PROGRAM = """
import logging, sys, structlog
from reach.runtime.logs import configure_logs

def parse_amount():
    try:
        return int(sys.argv[1])
    except ValueError as error:
        raise KeyError(sys.argv[1]) from error

configure_logs("info")
try:
    parse_amount()
except KeyError:
    structlog.get_logger().exception("ours")
    logging.getLogger("uvicorn.error").exception("a library's")
"""


def test_a_logged_traceback_has_frames_and_types_but_no_data():
    log = subprocess.run([sys.executable, "-c", PROGRAM, "card-4111"], capture_output=True, text=True).stderr
    assert [log.count(text) for text in ("\\nKeyError", "\nKeyError", "ValueError", "card-4111")] == [1, 1, 2, 0]
    assert "in parse_amount" in log
