"""The ten methods of Deng et al. 2017: two graph fusions times five node classifiers."""
