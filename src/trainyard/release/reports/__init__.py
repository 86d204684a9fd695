"""Renders self-contained HTML reports. Rendering needs no PyTorch, and viewing needs no scripts or network."""
