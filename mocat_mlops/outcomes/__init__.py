"""The outcomes that a model can predict, with one subpackage for each kind."""
