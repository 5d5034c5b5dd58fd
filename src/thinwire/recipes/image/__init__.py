"""Image classification, with the models and schedules of the DGC paper."""
