# build_site.py copies this beside the folder `pages`, which it fills in the checkout's own layout.
site_name: Shardwire
docs_dir: pages
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: "*.*.md" # The pages of source files.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
extra:
  generator: false
extra_css: [site.css]

markdown_extensions:
  - admonition
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            extensions: [docstrings.py]
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            modernize_annotations: true
            separate_signature: true
            show_bases: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, returns_named_value: false, returns_multiple_items: false}

nav:
  - Home: README.md
  - docs/installing.md
  - Tutorials:
      - A trainer and a generator: docs/tutorials/python.md
      - A CAF application: docs/tutorials/caf.md
  - How to:
      - docs/how-to/vllm.md
      - docs/how-to/other-engines.md
      - docs/how-to/trl.md
      - docs/how-to/verl.md
      - docs/how-to/megatron.md
      - docs/how-to/migrating.md
      - docs/how-to/meshes.md
      - docs/how-to/slurm.md
      - docs/how-to/kubernetes.md
      - docs/how-to/checkpoints.md
      - docs/how-to/fewer-bytes.md
      - docs/how-to/store-and-tables.md
      - docs/how-to/cpp.md
      - docs/how-to/slow-sync.md
      - docs/how-to/troubleshooting.md
  - Concepts:
      - docs/concepts/promises.md
      - docs/concepts/weight-sync.md
      - docs/concepts/transports.md
      - docs/concepts/security.md
  - Reference:
      - docs/reference/python.md
      - docs/reference/integrations.md
      - docs/reference/cpp.md
      - docs/reference/back-ends.md
      - docs/reference/commands.md
      - docs/reference/settings.md
      - docs/reference/weight-sync.md
      - docs/reference/store-and-tables.md
      - docs/reference/launchers.md
      - docs/reference/transports.md
      - docs/reference/formats.md
      - docs/reference/limits.md
  - The project:
      - docs/performance.md
      - docs/tested.md
      - CHANGELOG.md
      - docs/architecture.md
      - docs/development.md
      - CONTRIBUTING.md
