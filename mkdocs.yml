site_name: Rushlight
site_description: Open language models inside an async Python service
strict: true
# Pages are plain files, so that the built site also works without a web server.
use_directory_urls: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - memory.md
      - chats.md
      - structured.md
      - tools.md
      - search.md
      - batch-jobs.md
      - fake-model.md
      - web.md
      - monitoring.md
  - Models:
      - models.md
      - reasoning.md
      - snapshots.md
      - drafting.md
      - steering.md
      - converting.md
      - devices.md
      - cuda.md
  - Grammars:
      - grammars.md
      - json-schema.md
      - lark-and-abnf.md
      - testing-grammars.md
  - Serving:
      - serving.md
      - clients.md
      - ray.md
  - Look up:
      - api.md
      - reference.md
      - cli.md
      - limits.md
      - performance.md
      - llama-cpp-python.md
  - Contributing:
      - architecture.md
      - testing.md

theme:
  name: readthedocs
  # Pygments colours the code when the site is built, so the site loads nothing from elsewhere.
  highlightjs: false
  navigation_depth: 3

extra_css:
  - site.css

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

hooks:
  - scripts/site_hooks.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
