"""Dataset readers, label inference, split assignment and the prepared format that later steps load."""
