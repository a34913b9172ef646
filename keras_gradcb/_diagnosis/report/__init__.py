"""Shows a diagnosis: as text, as plots, as a layer graph and as a page."""
