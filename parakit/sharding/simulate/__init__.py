"""One step on fake tensors, and what it costs on given hardware."""
