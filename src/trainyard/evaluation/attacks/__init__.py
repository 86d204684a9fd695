"""Adversarial attacks. The entry point is `api.attack_model`, and docs/attacks.md describes the design."""
