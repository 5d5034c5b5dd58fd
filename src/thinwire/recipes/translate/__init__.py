"""Translation with the convolutional model of Gehring et al. (2017), on fairseq's files."""
