site_name: pgjax
site_dir: build/site
strict: true
validation:
  anchors: warn
theme:
  name: material
  font: false
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warnings: false }
            show_root_heading: true
            show_source: false
            separate_signature: true
nav:
  - index.md
  - Models: [components.md, models.md, data.md, numpyro.md]
  - Fitting: [sampling.md, methods.md, compilation.md, long-runs.md, hardware.md]
  - After a fit: [answers.md, checking.md]
  - Gallery:
      - gallery/seasonal.md
      - gallery/inflation.md
      - gallery/volatility.md
      - gallery/regime_switching.md
      - gallery/epidemic.md
      - gallery/capture_recapture.md
      - gallery/comparison.md
      - gallery/forecast_with_gaps.md
      - gallery/kernels.md
  - Inside: [kernels.md, targets.md, architecture.md, exactness.md]
  - benchmarks.md
  - glossary.md
  - reference.md
