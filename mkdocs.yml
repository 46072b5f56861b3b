site_name: syntaxjax
site_description: Train language models with syntax, and see what changed inside them.
use_directory_urls: false  # so that the built site opens from a folder
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: indigo}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: indigo}
plugins: [search]
hooks: [docs/hooks/reference.py, docs/hooks/source_links.py]
exclude_docs: |
  hooks/
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
not_in_nav: source/*

nav:
  - Start here: index.md
  - Tutorial: tutorial.md
  - Guides:
      - data.md
      - derive.md
      - files.md
      - configs.md
      - studies.md
      - reports.md
      - hierarchy.md
      - stacking.md
      - own_idea.md
      - finetuning.md
      - huggingface.md
      - babylm.md
      - scaling.md
      - python.md
  - Methods:
      - methods.md
      - recipes.md
      - probes.md
      - syntax_probes.md
      - behaviour.md
      - interventions.md
      - patching.md
      - step.md
      - transformations.md
  - Measurements:
      - results.md
      - speed.md
  - Reference:
      - reference/keys.md
      - reference/commands.md
      - reference/api.md
      - formats.md
      - development.md
