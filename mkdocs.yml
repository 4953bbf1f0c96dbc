site_name: atmem-sdk
site_description: Typed, durable task memory for agents
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
nav:
  - Home: index.md
  - Building agents:
      - process.md
      - item-tools.md
      - tasks.md
      - files.md
      - adapters/index.md
      - adapters/langgraph.md
      - adapters/clients.md
      - adapters/proxy.md
      - adapters/mcp.md
      - adapters/gui-agents.md
      - adapters/browser-use.md
  - Running a platform:
      - storage.md
      - operations.md
      - service.md
      - inspector.md
  - Training models:
      - own-environment.md
      - agents.md
      - datascope.md
      - adapters/devices.md
      - synthesis.md
      - training.md
      - str-grpo.md
      - evaluation.md
      - ablation.md
      - sizing.md
  - Reference:
      - concepts.md
      - protocol.md
      - api.md
      - performance.md
      - paper.md
      - architecture.md
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
markdown_extensions:
  - admonition
  - tables
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src, adapters, trainers]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
