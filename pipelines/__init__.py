"""The source of each built-in pipeline, next to its compiled YAML. `make pipelines` regenerates the YAML."""
