"""The interface between the launcher and the system that runs its workers, and the local implementation."""
