"""Find or install Chromium."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def find_chromium(playwright):
    if configured := os.environ.get("REACH_CHROMIUM"):
        assert shutil.which(configured), f"REACH_CHROMIUM is {configured}, which is not a program."
        return shutil.which(configured)

    def find_executable():
        bundled = playwright.chromium.executable_path
        return (
            shutil.which("chromium")
            or shutil.which("chromium-browser")
            or (bundled if Path(bundled).exists() else None)
        )

    installers = [[sys.executable, "-m", "playwright", "install", "chromium"]]
    if hasattr(os, "geteuid") and os.geteuid() == 0 and shutil.which("apt-get"):
        apt = "apt-get update && DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=120 install -y chromium"
        installers.insert(0, ["sh", "-c", apt])
    installer_output = ""
    while not (path := find_executable()):
        assert installers, (
            f"There is no Chromium, and installing it failed. Install it, or set REACH_CHROMIUM.\n{installer_output}"
        )
        process = subprocess.run(
            installers.pop(0), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600
        )
        installer_output += (process.stdout + process.stderr)[-1500:]
    return path
