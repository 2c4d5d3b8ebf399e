"""One scene per subject, drawn as text, a figure or a widget."""
