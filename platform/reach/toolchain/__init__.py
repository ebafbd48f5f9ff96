"""The download cache and the conda-forge installer for external programs."""
