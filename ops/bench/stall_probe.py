"""Poll a health endpoint until standard input is readable, and print the longest wait in seconds.

It is a process of its own, so that the benchmark's work on a large intent does not count as the router's.
"""

import select
import sys
import time
from http.client import HTTPConnection

connection, longest_s = HTTPConnection(sys.argv[1]), 0
connection.connect()
print("connected", flush=True)
while not select.select([sys.stdin], [], [], 0.005)[0]:
    started_at = time.perf_counter()
    connection.request("GET", "/healthz")
    connection.getresponse().read()
    longest_s = max(longest_s, time.perf_counter() - started_at)
print(longest_s)
