site_name: minidl
site_description: A deep-learning framework on NumPy whose mathematics you can read in an afternoon.
exclude_docs: |
  /extensions/
  /playground/fetch.py
  /playground/precompile.py
  __pycache__/
extra:
  # Neither MkDocs nor Zensical looks for Markdown extensions in the project's own folder.
  import_path: !!python/object/apply:site.addsitedir [.]
extra_css: [style.css]
watch: [minidl]

nav:
  - Five-minute tour: index.md
  - Playground: playground.md
  - Examples: examples.md
  - Learn:
      - Backpropagation: backpropagation.md
      - What fit does: fit.md
      - Automatic differentiation: autodiff.md
      - Convolution: convolution.md
      - Recurrence: recurrence.md
      - Attention: attention.md
      - The two source networks: source-networks.md
  - Use:
      - Training: training.md
      - Your own data: your-own-data.md
      - Several arrays, objectives and state: any-model.md
      - Language models: language-models.md
      - Recipes: recipes.md
      - More recipes: more-recipes.md
      - Your own layer, loss and optimizer: extending.md
      - Saving and deploying: deploying.md
      - Back ends and threads: back-ends.md
      - Coming from Keras or PyTorch: keras-and-pytorch.md
  - Measurements:
      - Results: results.md
      - Benchmarks: benchmarks.md
      - Benchmark tables: benchmarks/results.md
  - API reference:
      - Model: api/model.md
      - Layers: api/layers.md
      - Losses: api/losses.md
      - Optimizers and schedules: api/optimizers.md
      - Callbacks: api/callbacks.md
      - Automatic differentiation: api/autodiff.md
      - Array functions: api/ops.md
      - Metrics: api/metrics.md
      - Data: api/data.md
      - Plots: api/plot.md
      - ONNX and scikit-learn: api/integrations.md
  - Project:
      - Architecture: architecture.md
      - Contributing: contributing.md
      - Tapes and kernels: kernels.md
      - The model file: file-format.md
      - Changelog: changelog.md

theme:
  name: material
  font: false # the pages request nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.integrate]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Switch to dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Switch to light mode }

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.snippets: { base_path: ["."], check_paths: true, dedent_subsections: true }
  - pymdownx.superfences
  - docs.extensions.formulas:Formulas
  - docs.extensions.outputs:Outputs

plugins:
  - search:
      separator: '[\s\-.,:()\[\]=]+'
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            heading_level: 3
            line_length: 88
            members: false # each page lists the members that are meant for users
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: true
