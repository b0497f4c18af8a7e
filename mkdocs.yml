site_name: tdinterop
site_description: A batch container for PyTorch that works with other libraries.
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/build.py]
exclude_docs: build.py
extra_css: [assets/site.css]

theme:
  name: material
  font: false  # So that a page loads nothing from elsewhere.
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Light mode}

markdown_extensions:
  - pymdownx.highlight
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
            docstring_section_style: list
            filters: ["!^_"]
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false  # A test holds that, and also sees generated methods.

nav:
  - Home: index.md
  - Tutorial:
      - tutorial.md
      - Notebooks:
          - notebooks/index.md
          - notebooks/tour.md
          - notebooks/tabular.md
          - notebooks/text.md
          - notebooks/detection.md
          - notebooks/weather.md
          - notebooks/jax_record.md
          - notebooks/ray_reviews.md
  - Guides:
      - guides/training.md
      - guides/chat.md
      - guides/tables.md
      - guides/weather.md
      - guides/simulator.md
      - guides/replay-buffer.md
      - guides/big-data.md
      - guides/several-machines.md
      - guides/moving.md
  - Reference:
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
          - adapters/jax.md
          - adapters/ray.md
          - adapters/tensordict.md
      - Help:
          - surprises.md
          - silent.md
          - from-tensordict.md
          - upgrading.md
          - performance.md
      - API:
          - reference/containers.md
          - reference/functions.md
          - reference/modules.md
          - reference/adapters.md
  - Contributors:
      - architecture.md
      - glossary.md
