site_name: mocat_mlops
site_description: Train, tune, register and score disease models on multi-omics data
strict: true
# Link to page.html, so that the site also opens from disk without a server.
use_directory_urls: false

# MkDocs' bundled theme, which mkdocstrings supports.
theme:
  name: readthedocs
  highlightjs: false  # It would load a script from a CDN.
  navigation_depth: 3

extra_css: [site.css]
hooks: [docs/mkdocs_hooks.py]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            heading_level: 3
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - Your first model: tutorials/first-model.md
      - From your files to predictions: tutorials/own-files.md
      - A study across several cohorts: tutorials/several-cohorts.md
  - How-to guides:
      - Read other file layouts: how-to/shapes.md
      - Predict numbers and survival: how-to/outcomes.md
      - Build a panel or a formula: how-to/panels.md
      - Use a model at another lab: how-to/another-lab.md
      - Validate on several cohorts: how-to/validation.md
      - Run a study: how-to/studies.md
      - Track runs and models: how-to/tracking.md
      - Promote and serve a model: how-to/production.md
      - Run on a cluster: how-to/cluster.md
  - Reference:
      - Commands: reference/commands.md
      - Python API: reference/api.md
      - Data: reference/data.md
      - Manifests: reference/manifest.md
      - File formats: reference/formats.md
      - Preprocessing: reference/preprocessing.md
      - Training: reference/training.md
      - Statistics: reference/statistics.md
      - Scoring: reference/scoring.md
      - Comparators: reference/comparators.md
      - Glossary: reference/glossary.md
  - Explanation:
      - Models: explanation/models.md
      - When to trust a prediction: explanation/trust.md
      - Benchmarks: benchmarks.md
      - The papers' claims: explanation/papers.md
      - Architecture: architecture.md
