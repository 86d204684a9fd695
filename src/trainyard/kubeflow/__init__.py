"""The Kubeflow Pipelines adapter: executes steps as tasks, and runs or submits compiled pipelines."""
