"""Runs axe-core in a page."""

import os
import subprocess
from functools import cache

from reach.toolchain.cache import get_cache_directory
from support.node import get_node_directory

AXE_VERSION = "4.14.2"
RUN_AXE = """async () => (await axe.run({resultTypes: ["violations"]})).violations
    .filter((violation) => ["serious", "critical"].includes(violation.impact))
    .map((violation) => `${violation.id}: ${violation.nodes[0].html} ${violation.nodes[0].failureSummary}`)"""


@cache
def _read_axe_source():
    directory, node_directory = get_cache_directory() / f"axe-core-{AXE_VERSION}", get_node_directory()
    path = directory / "node_modules/axe-core/axe.min.js"
    if not path.exists():
        command = [node_directory / "npm", "install", "--prefix", directory, "--no-audit", f"axe-core@{AXE_VERSION}"]
        env = os.environ | {"PATH": f"{node_directory}{os.pathsep}{os.environ['PATH']}"}
        subprocess.run(command, env=env, check=True, capture_output=True, timeout=300)
    return path.read_text()


async def find_serious_violations(page):
    """Return the page's serious and critical violations. `evaluate` is exempt from its Content-Security-Policy."""
    if not await page.evaluate("'axe' in window"):
        await page.evaluate(_read_axe_source())
    return await page.evaluate(RUN_AXE)
