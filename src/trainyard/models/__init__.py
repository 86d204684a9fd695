"""Model architectures and file formats. Every model maps NCHW pixels in [0, 1] to one logit per class."""
