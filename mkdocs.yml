site_name: tdinterop
site_description: A batch container for PyTorch that works with other libraries.
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/build.py]
exclude_docs: build.py

theme:
  name: readthedocs
  highlightjs: false

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            filters: ["!^_"]
            docstring_options:
              warn_missing_types: false

nav:
  - Home: index.md
  - The core:
      - container.md
      - entries.md
      - ragged.md
      - specs.md
      - types.md
      - collating.md
      - files.md
      - datasets.md
      - loader.md
      - devices.md
      - distributed.md
      - models.md
      - record.md
  - Adapters:
      - frameworks.md
      - adapters/lightning.md
      - adapters/accelerate.md
      - adapters/transformers.md
      - fine-tuning.md
      - adapters/trl.md
      - adapters/torchvision.md
      - adapters/datasets.md
      - adapters/pandas.md
      - adapters/arrow.md
      - adapters/pandera.md
      - adapters/xarray.md
      - adapters/ray.md
      - adapters/jax.md
      - adapters/tensordict.md
  - Help:
      - from-tensordict.md
      - surprises.md
      - upgrading.md
      - performance.md
      - architecture.md
  - API reference:
      - reference/containers.md
      - reference/functions.md
      - reference/modules.md
      - reference/adapters.md
