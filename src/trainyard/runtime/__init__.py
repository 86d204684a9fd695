"""Process-level and device-level support: devices, RNG, inference optimization, signals and logging."""
