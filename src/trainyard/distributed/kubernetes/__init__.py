"""Runs training jobs and standalone pods on Kubernetes."""
