"""The figures of a comparison, as tables, plots and a page."""
