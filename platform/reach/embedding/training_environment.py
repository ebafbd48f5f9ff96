"""The Python environment in which sentence-transformers exports and trains models.

It is separate from the server's for two reasons: PyPI's torch for Linux requires 4 GB of CUDA libraries, and
transformers excludes the version of tokenizers that the router uses.
"""

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import reach
from reach.protocol.errors import ReachError
from reach.toolchain.cache import fetch_from_conda, get_cache_directory

CONDA_SPECS = ("python 3.14.* *_cp314", "pytorch >=2.10,<3 cpu_generic*", "pip")
REQUIREMENTS = Path(__file__).with_name("training-requirements.lock")


class TrainingJobError(ReachError):
    code = "model_unavailable"


def get_training_python() -> Path:
    """Return REACH_TRAINING_PYTHON, or else the interpreter of an environment that the first call installs."""
    if configured := os.environ.get("REACH_TRAINING_PYTHON"):
        return Path(configured)
    digest = hashlib.sha256(repr(CONDA_SPECS).encode() + REQUIREMENTS.read_bytes()).hexdigest()[:12]
    arguments = (*CONDA_SPECS, f"--requirements={REQUIREMENTS}")
    prefix = fetch_from_conda(
        "sentence-transformers and CPU torch", get_cache_directory() / f"training-{digest}", *arguments
    )
    return prefix / "bin" / "python"


def run_training_job(
    module: str | Path, *arguments: str | Path, on_output: Callable[[str], None] = lambda line: None
) -> None:
    """Run `module`, a name or a file, in the training environment, passing each line of its output to `on_output`.

    `module` may import only the standard library, that environment's libraries, and Reach modules that do the same.
    Raise TrainingJobError with the last line of stderr if it fails.
    """
    python = get_training_python()
    with tempfile.TemporaryDirectory() as import_root, tempfile.TemporaryFile("w+", errors="replace") as errors:
        # Expose only the `reach` package: its parent may be a site-packages with incompatible libraries.
        Path(import_root, "reach").symlink_to(Path(reach.__file__).parent)
        try:
            job = subprocess.Popen(
                [python, "-s", "-P", "-u", *(["-m"] if isinstance(module, str) else []), module, *arguments],
                env={**os.environ, "PYTHONPATH": import_root},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise TrainingJobError(f"Cannot run {python}: {error.strerror}. Check REACH_TRAINING_PYTHON.") from None
        with job:
            try:
                for line in job.stdout or ():
                    on_output(line.rstrip("\n"))
            except BaseException:
                job.kill()
                raise
        if job.returncode < 0:
            raise TrainingJobError(f"killed by signal {-job.returncode}")
        if job.returncode:
            errors.seek(0)
            raise TrainingJobError(errors.read().strip().rpartition("\n")[2])
