"""Dense video captioning with the Masked Transformer of Zhou et al. (2018)."""
