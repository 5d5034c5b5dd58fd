"""When and how ranks exchange gradients."""
