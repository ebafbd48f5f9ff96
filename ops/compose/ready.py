"""`ready.py HOST:PORT` exits with 0 if /readyz returns 200. The image has no curl, and urllib would use a proxy."""

import sys
from http.client import HTTPConnection

connection = HTTPConnection(sys.argv[1], timeout=6)
connection.request("GET", "/readyz")
reply = connection.getresponse()
sys.exit(0 if reply.status == 200 else reply.read().decode())
