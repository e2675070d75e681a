# MLflow reuses the environment until this file changes, so it carries the hash of the pins.
# constraints.txt: fd191c9545cdd79c
name: mocat_mlops
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - -c constraints.txt
      - .
