"""The files that make a published location a model repository for Triton and KServe."""
