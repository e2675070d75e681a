"""MOCAT (Yao et al. 2024): autoencoders with auxiliary classifiers, attention and ConfNet."""
