"""Synthetic workloads in the Ascend format, read live as `synthetic:` or saved as a capture by `synth`."""
