site_name: wholeprog
strict: true
theme: readthedocs
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: /hooks.py
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options: {show_source: false, show_if_no_docstring: true, inherited_members: true, show_root_toc_entry: false}
nav:
  - index.md
  - For users:
      - tutorial.md
      - concepts.md
      - kernels.md
      - plans.md
      - graphs.md
      - running.md
      - launch-features.md
      - bulk-copies.md
      - printf.md
      - command-line.md
      - cuda-programs.md
      - triton.md
      - pytorch.md
      - pytorch-operators.md
      - testing.md
      - software-device.md
      - checks.md
      - nvidia-driver.md
      - catalog.md
      - tensor.md
      - models.md
      - profiling.md
  - For compiler authors:
      - typed-plans.md
      - wplan.md
      - sass.md
      - sass-files.md
      - typed-programs.md
      - scheduling.md
      - lowering.md
  - For maintainers:
      - architecture.md
      - hardware.md
      - executor.md
      - conformance.md
  - Reference:
      - reference.md
      - reference/wholeprog.md
      - reference/kernels.md
      - reference/tensor.md
      - reference/pytorch.md
      - reference/triton.md
      - reference/testing.md
      - reference/analysis.md
      - reference/plan.md
      - reference/realize.md
      - reference/regions.md
      - reference/simulator.md
      - reference/driver.md
